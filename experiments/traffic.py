"""Product networks versus recurrent networks, forecasting road speeds on Los-loop.

    python -m experiments.traffic DATA

Seed 0 of each model searches GRID; the other seeds use the best validation settings.
"""

import functools

import torch
from torch.nn import Linear, ReLU, Sequential
from torch_geometric.nn import DenseGCNConv

from examples.traffic import (
    HISTORY,
    HORIZONS,
    compute_errors,
    compute_std_mean,
    encode_time_of_day,
    load_traffic,
    repeat_last_value,
    split_windows,
)
from experiments import runner
from torch_geometric_product import Factor, ProductGraph, WaveletBasis
from torch_geometric_product.models import ProductGNN

MODELS = {
    "GRU": {"spatial": False},
    "GCN + GRU": {"spatial": True},
    "sum": {"layer": "sum"},
    "composition": {"layer": "composition"},
    "tree": {"layer": "tree"},
    "polynomial": {"layer": "polynomial", "degree": (2, 1)},
    "wavelets": {"layer": "wavelet"},
    "identity for wavelets": {"layer": "wavelet", "identity": True},
}
# A patch is the number of five-minute steps that make one step of the model.
GRID = [
    {"patch": 3, "channels": 32, "peak": 0.01},
    {"patch": 3, "channels": 32, "peak": 0.03},
]
ERRORS = [f"{minutes} min {kind}" for minutes in HORIZONS for kind in ("MAE", "RMSE")]
COLUMNS = {
    **{name: (name, 2) for name in ERRORS},
    "validation MAE": ("validation", 3),
    "CPU seconds": ("seconds", 0),
}


class RecurrentEncoder(torch.nn.Module):
    """One GRU for all sensors. If ``spatial``, it also reads a GCN of each step."""

    def __init__(self, road, in_channels, channels, spatial):
        super().__init__()
        self.road = torch.from_numpy(road)
        # On 207 nodes, PyG's dense GCN is faster than its sparse one.
        self.gcn = DenseGCNConv(in_channels, channels) if spatial else None
        self.gru = torch.nn.GRU(in_channels + spatial * channels, channels)
        self.out_channels = channels

    def forward(self, x):
        x = x.permute(2, 0, 1, 3).contiguous()
        if self.gcn:
            aggregated = self.gcn(x.flatten(0, 1), self.road).relu()
            x = torch.cat([x, aggregated.unflatten(0, x.shape[:2])], dim=-1)
        return self.gru(x.flatten(1, 2))[1].view(*x.shape[1:3], -1)


class ProductEncoder(torch.nn.Module):
    """A ``ProductGNN`` on sensors × time, which returns each sensor's whole window."""

    def __init__(self, road, steps, in_channels, channels, identity=False, **options):
        super().__init__()
        self.graph = ProductGraph(road=road, time=Factor.path(steps, directed=True))
        if identity:
            self.graph = WaveletBasis.identity(self.graph.num_nodes)
        elif options["layer"] == "wavelet":
            self.graph = WaveletBasis.from_product(self.graph)
        num_factors = len(self.graph.shape)
        self.gnn = ProductGNN(
            in_channels, channels, num_layers=2, num_factors=num_factors, **options
        )
        self.out_channels = steps * channels

    def forward(self, x):
        y = self.gnn(x.flatten(1, 2), self.graph)
        # Scaled, so that the head's effective learning rate is independent of steps.
        return y.view(*x.shape[:2], -1) / x.size(2)


class Forecaster(torch.nn.Module):
    """Encodes ``[batch, sensors, steps, channels]``, and predicts speed changes."""

    def __init__(self, road, std, mean, patch, channels, **options):
        super().__init__()
        self.std = std
        self.mean = mean
        self.steps = HISTORY // patch
        if "layer" in options:
            self.encode = ProductEncoder(
                road, self.steps, in_channels=3 * patch, channels=channels, **options
            )
        else:
            self.encode = RecurrentEncoder(road, 3 * patch, channels, **options)
        self.head = Sequential(
            Linear(self.encode.out_channels, 32), ReLU(), Linear(32, len(HORIZONS))
        )

    def forward(self, history, time):
        x = (history.unsqueeze(-1) - self.mean) / self.std
        x = torch.cat([x, encode_time_of_day(time).expand(*history.shape, 2)], dim=-1)
        x = x.transpose(1, 2).reshape(len(x), x.size(2), self.steps, -1)
        return history[:, -1:] + 10 * self.head(self.encode(x)).transpose(1, 2)


def train_model(road, std_mean, splits, checkpoint, epochs, peak, **options):
    training, validation, test = splits
    model = Forecaster(road, *std_mean, **options)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def train_epoch(epoch):
        batches = torch.randperm(len(training)).split(16)
        for step, batch in enumerate(batches):
            runner.set_one_cycle_lr(
                optimizer, peak, (epoch + step / len(batches)) / epochs
            )
            x, time, y = training[batch]
            optimizer.zero_grad()
            torch.nn.functional.smooth_l1_loss(model(x, time), y).backward()
            optimizer.step()

    def validate():
        return compute_mean_mae(model, validation)

    result = runner.fit_model(
        model,
        optimizer,
        train=train_epoch,
        validate=validate,
        epochs=epochs,
        checkpoint=checkpoint,
    )
    return {**result, **compute_test_errors(model, test)}


def compute_mean_mae(forecast, windows):
    return compute_errors(forecast, windows)[:, 0].mean().item()


def compute_test_errors(forecast, windows):
    return dict(
        zip(ERRORS, compute_errors(forecast, windows).flatten().tolist(), strict=True)
    )


def evaluate_last_value(splits):
    forecast = functools.partial(repeat_last_value, default=torch.nan)
    result = {"validation": compute_mean_mae(forecast, splits[1]), "seconds": 0}
    return {"name": "last value", **result, **compute_test_errors(forecast, splits[2])}


def main(argv=None):
    parser = runner.build_parser(__doc__)
    parser.add_argument("--epochs", type=runner.parse_positive_int, default=8)
    args = parser.parse_args(argv)
    speed, road, first_step = load_traffic(args.data)
    if speed.isnan().any():
        parser.error("speeds are missing, which only examples/traffic.py supports")
    splits = list(split_windows(speed, first_step))
    checksum = runner.compute_checksum(
        speed, torch.from_numpy(road), splits[0].tensors[1]
    )
    directory = args.output / "traffic" / checksum
    fit = functools.partial(train_model, road, compute_std_mean(speed), splits)
    models = {
        name: {**settings, "epochs": args.epochs} for name, settings in MODELS.items()
    }
    results = runner.tune_and_repeat(
        directory, fit, models=models, grid=GRID, runs=args.runs
    )
    print(
        runner.format_table(
            "test error, mph", [evaluate_last_value(splits), *results], COLUMNS
        )
    )


if __name__ == "__main__":
    main()
