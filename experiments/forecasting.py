"""ProductForecaster, its ablations, STID and Graph WaveNet on the flows of PEMS08.

    python -m experiments.forecasting DATA [--device cuda]

The standard protocol: 12 steps in and 12 out, windows split 60 / 20 / 20 by time, and
errors over all 12 steps without the zero targets. All models share one training
protocol. Graph WaveNet trains for as many seconds as ProductForecaster, the others for
as many epochs.
"""

import functools
import itertools
import time

import numpy as np
import torch

from experiments import runner
from experiments.forecasting_baselines import STEPS, STEPS_PER_DAY, STID, GraphWaveNet
from torch_geometric_product import AdaptiveFactor
from torch_geometric_product.models import ProductForecaster

BATCH_SIZE = 16
MAX_LR = 4e-3
WARMUP = 0.05
ABLATIONS = {
    "no road factor": {"graph": None},
    "no learned factor": {"learned_rank": 0},
    "no time factor": {"time_degree": 0},
    "none of the three": {"graph": None, "learned_rank": 0, "time_degree": 0},
    "no seasonal profile": {"season_rank": 0},
}
COLUMNS = {
    "MAE": ("mae", 2),
    "RMSE": ("rmse", 2),
    "MAPE, %": ("mape", 2),
    "validation MAE": ("validation", 2),
    "parameters": ("parameters", 0),
    "CPU seconds": ("seconds", 0),
}


class Windows:
    """The flows ``[time, nodes, 1]``. A window is the index of its last input step."""

    def __init__(self, flow):
        self.flow = flow
        self.inputs = flow
        times = torch.arange(STEPS - 1, len(flow) - STEPS, device=flow.device)
        sizes = [round(0.6 * len(times)), round(0.2 * len(times))]
        self.training, self.validation, self.test = times.split(
            [*sizes, len(times) - sum(sizes)]
        )
        self.std, self.mean = torch.std_mean(flow[: sizes[0]])
        self.offsets = torch.arange(1, 1 + STEPS, device=flow.device)

    def get_history(self, times):
        return self.inputs[times[:, None] - STEPS + self.offsets]

    def compute_errors(self, model, times):
        """Return the absolute errors, which are 0 at zero targets, and the targets."""
        x = (self.get_history(times) - self.mean) / self.std
        target = self.flow[times[:, None] + self.offsets]
        forecast = model(x, times) * self.std + self.mean
        return (forecast - target).abs() * (target > 0), target

    def collect_errors(self, model, times):
        """Return ``compute_errors`` of any number of windows, one batch at a time."""
        batches = (self.compute_errors(model, t) for t in times.split(BATCH_SIZE))
        return map(torch.cat, zip(*batches, strict=True))

    @torch.no_grad()
    def compute_metrics(self, model, times):
        error, target = self.collect_errors(model, times)
        error = error[target > 0].double()
        target = target[target > 0]
        return {
            "mae": error.mean().item(),
            "rmse": error.square().mean().sqrt().item(),
            "mape": 100 * (error / target).mean().item(),
        }


class MuonAdamW(torch.optim.AdamW):
    """Muon for the matrices of ``model.blocks``, and AdamW for the other parameters.

    ``torch.optim.Muon`` rejects a filter's 3-D weight, and computes in bfloat16, which
    most CPUs emulate. Embeddings get a higher learning rate and weight decay.
    """

    def __init__(self, model):
        matrices = [p for p in model.blocks.parameters() if p.dim() > 1]
        embeddings = [
            parameter
            for module in model.modules()
            if isinstance(module, torch.nn.Embedding | AdaptiveFactor)
            for parameter in module.parameters()
        ]
        grouped = {*matrices, *embeddings}
        groups = [
            {"params": matrices, "momenta": [torch.zeros_like(p) for p in matrices]},
            {"params": embeddings, "lr_scale": 4, "weight_decay": 0.3},
            {"params": [p for p in model.parameters() if p not in grouped]},
        ]
        super().__init__(groups, betas=(0.9, 0.99), weight_decay=0.05, fused=True)

    @torch.no_grad()
    def step_at(self, progress):
        """Take one step, at the fraction ``progress`` of a triangular schedule."""
        lr = MAX_LR * min(progress / WARMUP, (1 - progress) / (1 - WARMUP))
        for group in self.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1)
        group = self.param_groups[0]
        for weight, momentum in zip(group["params"], group["momenta"], strict=True):
            momentum.lerp_(weight.grad, 0.1)
            direction = weight.grad.lerp(momentum, 0.9)
            update = orthogonalize(direction.flatten(0, -2))
            weight.mul_(1 - lr * group["weight_decay"])
            weight.sub_(
                update.reshape_as(weight), alpha=0.2 * max(update.shape) ** 0.5 * lr
            )
            weight.grad = None  # so that AdamW skips it
        self.step()
        self.zero_grad()


def orthogonalize(matrix):
    """Move the singular values close to 1, with Muon's Newton–Schulz iteration."""
    if matrix.size(0) > matrix.size(1):
        return orthogonalize(matrix.t()).t()
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.t()
        polynomial = gram.addmm(gram, gram, beta=-4.775, alpha=2.0315)
        matrix = matrix.addmm(polynomial, matrix, beta=3.4445)
    return matrix


def load_pems(data):
    """Return the flows ``[time, nodes, 1]`` and the directed adjacency matrix."""
    with np.load(data / "PEMS08" / "pems08.npz") as file:
        flow = torch.from_numpy(file["flow"].astype(np.float32))
        source, target = torch.from_numpy(file["edges"].astype(np.int64)).t()
    road = torch.zeros(flow.size(1), flow.size(1))
    road[source, target] = 1
    return flow[..., None], road


def build_model(road, model, **options):
    if model == "STID":
        return STID(len(road))
    if model == "Graph WaveNet":
        return GraphWaveNet(road)
    options = {
        "graph": road.maximum(road.t()),
        "calendar": (STEPS_PER_DAY, 7),
    } | options
    return ProductForecaster(len(road), STEPS, STEPS, **options)


def train_model(windows, road, checkpoint, epochs=1, seconds=None, **options):
    """Train for ``epochs``, or for ``seconds`` with one validation at the end."""
    model = build_model(road, **options).to(windows.flow.device)
    optimizer = MuonAdamW(model)

    def shuffle_windows():
        order = torch.randperm(len(windows.training))
        return windows.training[order].split(BATCH_SIZE)

    def train_epoch(epoch):
        start = time.process_time()
        batches = shuffle_windows()
        schedule = (epoch + (np.arange(len(batches)) + 0.5) / len(batches)) / epochs
        if seconds is not None:
            batches = (batch for _ in itertools.count() for batch in shuffle_windows())
            elapsed = (
                (time.process_time() - start) / seconds for _ in itertools.count()
            )
            schedule = itertools.takewhile(lambda progress: progress < 1, elapsed)
        for progress, batch in zip(schedule, batches, strict=False):
            error, target = windows.compute_errors(model, batch)
            (error.sum() / target.count_nonzero()).backward()
            optimizer.step_at(float(progress))

    def validate():
        return windows.compute_metrics(model, windows.validation)["mae"]

    result = runner.fit_model(
        model,
        optimizer,
        train=train_epoch,
        validate=validate,
        epochs=epochs,
        checkpoint=checkpoint,
    )
    result["parameters"] = sum(p.numel() for p in model.parameters())
    return result | windows.compute_metrics(model, windows.test)


def main(argv=None):
    parser = runner.build_parser(__doc__)
    parser.add_argument("--epochs", type=runner.parse_positive_int, default=4)
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args(argv)
    flow, road = load_pems(args.data)
    checksum = runner.compute_checksum(flow, road)
    directory = args.output / "forecasting" / f"{checksum}-{args.device.type}"
    train = functools.partial(train_model, Windows(flow.to(args.device)), road)

    def run_seed(name, seed=0, **settings):
        return runner.run_cached(directory, name, seed, train, **settings)

    ours = {"model": "ProductForecaster", "epochs": args.epochs}
    results = [run_seed("ProductForecaster", seed, **ours) for seed in range(args.runs)]
    results += [
        run_seed(name, **ours, **options) for name, options in ABLATIONS.items()
    ]
    wavenet = run_seed(
        "Graph WaveNet", model="Graph WaveNet", seconds=results[0]["seconds"]
    )
    results += [
        run_seed("STID", seed, model="STID", epochs=args.epochs)
        for seed in range(args.runs)
    ]
    print(runner.format_table("test error", [*results, wavenet], COLUMNS))
    errors = ", ".join(f"{error:.2f}" for error in results[0]["errors"])
    print(f"\nValidation MAE of ProductForecaster after each epoch, seed 0: {errors}")


if __name__ == "__main__":
    main()
