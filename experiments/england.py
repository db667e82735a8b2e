"""Daily mobility graphs versus a static one, forecasting COVID-19 cases in England.

    python -m experiments.england DATA

Each window holds a week of cases in 129 regions, and its target is the next day. The
windows are split 60 / 20 / 20 by time. Seed 0 of each model searches GRID; the other
seeds use the best validation settings.
"""

import functools
import json

import torch

from experiments import runner
from torch_geometric_product.models import ProductForecaster

STEPS = 7
BATCH_SIZE = 8
MODELS = {
    "no graph": {"graph": "none"},
    "static graph": {"graph": "static"},
    "daily graphs": {"graph": "daily"},
}
GRID = [
    {"patch_size": patch_size, "max_lr": max_lr}
    for patch_size in (1, 3)
    for max_lr in (1e-3, 3e-3, 1e-2)
]
BASELINES = {
    "last value": lambda history, _: history[:, -1:],
    "mean of the week": lambda history, _: history.mean(1, keepdim=True),
}
COLUMNS = {
    "MAE": ("mae", 2),
    "validation MAE": ("validation", 2),
    "CPU seconds": ("seconds", 1),
}


class Windows:
    """Cases ``[days, regions, 1]`` and graphs ``[days, regions, regions]``.

    A window is the index of its last input day.
    """

    def __init__(self, cases, mobility):
        self.cases = cases
        self.mobility = mobility
        days = torch.arange(STEPS - 1, len(cases) - 1)
        boundaries = [round(0.6 * len(days)), round(0.8 * len(days))]
        self.training, self.validation, self.test = days.tensor_split(boundaries)
        training_days = slice(self.training[-1] + 1)
        self.std, self.mean = torch.std_mean(cases[training_days])
        self.mean_mobility = mobility[training_days].mean(0)

    def compute_mae(self, forecast, days):
        """Return the error in cases of ``forecast(standardized history, graphs)``."""
        history_days = days[:, None] + torch.arange(1 - STEPS, 1)
        x = (self.cases[history_days] - self.mean) / self.std
        prediction = forecast(x, self.mobility[history_days]) * self.std + self.mean
        return (prediction - self.cases[days[:, None] + 1]).abs().mean()


def load_england(data):
    """Return the cases, and each day's matrix of movements ``[source, target]``."""
    stored = json.loads((data / "temporal" / "england_covid.json").read_text())
    cases = torch.tensor(stored["y"], dtype=torch.float32)
    day_count, region_count = cases.shape
    mobility = torch.zeros(day_count, region_count, region_count)
    edges = stored["edge_mapping"]
    for day, matrix in enumerate(mobility):
        index = torch.tensor(edges["edge_index"][str(day)]).t()
        weight = torch.tensor(edges["edge_weight"][str(day)], dtype=torch.float32)
        matrix.index_put_(tuple(index), weight, accumulate=True)
    return cases[..., None], mobility


def train_model(windows, checkpoint, *, graph, epochs, patch_size, max_lr):
    model = ProductForecaster(
        num_nodes=windows.cases.size(1),
        steps=STEPS,
        horizon=1,
        graph=windows.mean_mobility if graph == "static" else None,
        dynamic_graph=graph == "daily",
        node_embeddings=False,  # a month of data is too little to fit them
        patch_size=patch_size,
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def forecast(x, mobility):
        if model.dynamic_graph:
            return model(x, graph=mobility)
        return model(x)

    def train_epoch(epoch):
        order = torch.randperm(len(windows.training))
        batches = windows.training[order].split(BATCH_SIZE)
        for step, days in enumerate(batches):
            progress = (epoch + step / len(batches)) / epochs
            runner.set_one_cycle_lr(optimizer, max_lr, progress)
            optimizer.zero_grad()
            windows.compute_mae(forecast, days).backward()
            optimizer.step()

    result = runner.fit_model(
        model,
        optimizer,
        train=train_epoch,
        validate=lambda: windows.compute_mae(forecast, windows.validation),
        epochs=epochs,
        checkpoint=checkpoint,
    )
    return result | {"mae": windows.compute_mae(forecast, windows.test).item()}


def evaluate_baseline(windows, name):
    return {
        "name": name,
        "mae": windows.compute_mae(BASELINES[name], windows.test).item(),
        "validation": windows.compute_mae(BASELINES[name], windows.validation).item(),
        "seconds": 0,
    }


def main(argv=None):
    parser = runner.build_parser(__doc__, runs=5)
    parser.add_argument("--epochs", type=runner.parse_positive_int, default=30)
    args = parser.parse_args(argv)
    cases, mobility = load_england(args.data)
    windows = Windows(cases, mobility)
    results = [evaluate_baseline(windows, name) for name in BASELINES]
    results += runner.tune_and_repeat(
        args.output / "england" / runner.compute_checksum(cases, mobility),
        functools.partial(train_model, windows),
        models={
            name: fixed | {"epochs": args.epochs} for name, fixed in MODELS.items()
        },
        grid=GRID,
        runs=args.runs,
    )
    print(runner.format_table("test error, cases", results, COLUMNS))


if __name__ == "__main__":
    main()
