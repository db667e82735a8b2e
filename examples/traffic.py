"""Forecasts road speeds in Los Angeles from the last hour at 207 sensors.

    python examples/traffic.py DATA
    torchrun --standalone --nproc-per-node 2 examples/traffic.py DATA

DATA holds traffic/los_loop, the week of METR-LA speeds from Zhao et al., T-GCN (2019),
or your own los_speed.csv and los_adj.csv. Speeds may be missing.
"""

import argparse
import copy
import functools
import math
from pathlib import Path

import pandas as pd
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import trange

from torch_geometric_product.models import ProductForecaster

if __package__:
    from . import sensor_files
else:
    import sensor_files

STEP = pd.Timedelta(minutes=5)
STEPS_PER_DAY = pd.Timedelta(days=1) // STEP
HISTORY = 12
HORIZONS = {15: 3, 30: 6, 60: 12}  # minutes, and five-minute steps
MIN_STEPS = 10 * (HISTORY + max(HORIZONS.values()))


def load_traffic(data, **file_options):
    """Return the speeds ``[steps, sensors]``, the adjacency matrix and the first step.

    A missing speed is NaN. The first step is counted from midnight, and is 0 in a file
    without timestamps.
    """
    speed_path = Path(data) / "traffic" / "los_loop" / "los_speed.csv"
    road_path = speed_path.with_name("los_adj.csv")
    speed = sensor_files.read_sensor_file(speed_path, **file_options)
    decimal = file_options.get("decimal")
    road = sensor_files.read_adjacency_file(road_path, decimal=decimal)
    if speed.shape[1] != len(road):
        raise ValueError(
            f"{speed_path} has {speed.shape[1]} sensors, but {road_path} has "
            f"{len(road)}; remove any column that is not a sensor or the timestamp"
        )
    if speed.columns.is_unique and set(speed.columns) == set(road.columns):
        road = road.loc[speed.columns, speed.columns]
    if len(speed) < MIN_STEPS:
        raise ValueError(
            f"{speed_path} has {len(speed)} time steps, but at least {MIN_STEPS} are "
            "needed, so that the validation split holds one window"
        )
    first_step = 0
    if isinstance(speed.index, pd.DatetimeIndex):
        start, second = speed.index[:2]
        if second - start != STEP:
            raise ValueError(
                f"{speed_path} has a step of {second - start}, but this example needs "
                "5 minutes; resample the speeds"
            )
        first_step = (start - start.normalize()) // STEP
    speeds = torch.tensor(speed.to_numpy("float32")).contiguous()
    return speeds, road.to_numpy("float32", copy=True), first_step


def split_steps(speed):
    """Return the indices of the training, validation and test steps: 70 / 10 / 20."""
    boundaries = [int(0.7 * len(speed)), int(0.8 * len(speed))]
    indices = torch.arange(len(speed)).tensor_split(boundaries)
    return dict(zip(["training", "validation", "test"], indices, strict=True))


def compute_std_mean(speed):
    """Return the standard deviation and the mean of the observed training speeds."""
    training = speed[split_steps(speed)["training"]]
    std, mean = torch.std_mean(training[training.isfinite()])
    return float(std) or 1.0, float(mean)


def split_windows(speed, first_step=0):
    """Yield the windows of each split. No window crosses a split boundary.

    A window is the history ``[12, sensors]``, its last step counted from the first
    midnight, and the target speeds ``[horizons, sensors]``.
    """
    past = torch.arange(1 - HISTORY, 1)
    future = torch.tensor(list(HORIZONS.values()))
    for name, steps in split_steps(speed).items():
        now = steps[HISTORY - 1 : -future.max()].unsqueeze(1)
        target = speed[now + future]
        if not target.isfinite().any((0, 2)).all():
            raise ValueError(
                f"the {name} split, steps {steps[0]} to {steps[-1]}, has no observed "
                "target at some horizon; use a period with a shorter outage"
            )
        yield TensorDataset(speed[now + past], first_step + now[:, 0], target)


def encode_time_of_day(time):
    """Return the sine and cosine of each history step, ``[batch, 12, 1, 2]``."""
    steps = time[:, None] + torch.arange(1 - HISTORY, 1, device=time.device)
    phase = 2 * math.pi / STEPS_PER_DAY * steps
    return torch.stack([phase.sin(), phase.cos()], dim=-1).unsqueeze(2)


class SpeedForecaster(torch.nn.Module):
    """A ``ProductForecaster`` that reads and returns mph, at the reported horizons."""

    def __init__(self, road, std, mean):
        super().__init__()
        self.std = std
        self.mean = mean
        # A week is too short for a calendar, so the time of day is a covariate.
        self.model = ProductForecaster(
            len(road), HISTORY, max(HORIZONS.values()), graph=road, covariate_channels=2
        )

    def forward(self, history, time):
        x = (history.unsqueeze(-1) - self.mean) / self.std
        y = self.model(x, covariates=encode_time_of_day(time)) * self.std + self.mean
        return y[:, [step - 1 for step in HORIZONS.values()], :, 0]


def repeat_last_value(history, time, default):
    """Return each sensor's last observed speed in the window, or else ``default``."""
    last = torch.full_like(history[:, 0], default)
    for speed in history.unbind(1):
        last = speed.where(speed.isfinite(), last)
    return last.unsqueeze(1)


def compute_loss(prediction, target):
    """Return the smooth L1 loss over the observed targets, or 0 if there are none."""
    is_observed = target.isfinite()
    total = F.smooth_l1_loss(
        prediction[is_observed], target[is_observed], reduction="sum"
    )
    return total / is_observed.sum().clamp(min=1)


@torch.no_grad()
def compute_errors(forecast, windows, device="cpu"):
    """Return the MAE and the RMSE over the observed targets, as ``[horizons, 2]``."""
    batches = ([t.to(device) for t in batch] for batch in DataLoader(windows, 32))
    prediction = torch.cat([forecast(x, time) for x, time, _ in batches]).cpu()
    target = windows.tensors[2]
    is_observed = target.isfinite()
    error = (prediction - target).where(is_observed, 0)
    count = is_observed.sum((0, 2))
    mae = error.abs().sum((0, 2)) / count
    mse = error.square().sum((0, 2)) / count
    return torch.stack([mae, mse.sqrt()], dim=1)


def train_model(model, training, validation, epochs, seed=0, device="cpu"):
    """Train, and restore the weights of the epoch with the lowest validation MAE."""
    rank = 0
    world_size = 1
    replica = model.to(device)
    if dist.is_initialized():
        rank = dist.get_rank()
        world_size = dist.get_world_size()
        replica = DistributedDataParallel(model)
    sampler = DistributedSampler(training, world_size, rank, seed=seed)
    loader = DataLoader(training, max(16 // world_size, 1), sampler=sampler)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-3, total_steps=epochs * len(loader)
    )
    best_mae = math.inf
    best_state = None
    for epoch in (bar := trange(epochs, disable=rank > 0)):
        sampler.set_epoch(epoch)
        for batch in loader:
            x, time, y = (t.to(device) for t in batch)
            optimizer.zero_grad()
            compute_loss(replica(x, time), y).backward()
            optimizer.step()
            schedule.step()
        mae = compute_errors(model, validation, device)[:, 0].mean().item()
        if mae < best_mae:
            best_mae = mae
            best_state = copy.deepcopy(model.state_dict())
        bar.set_postfix(validation_mae=f"{best_mae:.3f}")
    model.load_state_dict(best_state)


def print_results(results):
    """Print each model's errors, as the mean ± standard deviation of its runs."""
    columns = [f"{minutes} min {e}" for minutes in HORIZONS for e in ("MAE", "RMSE")]
    print(f"\n| test error, mph | {' | '.join(columns)} |\n|{'---|' * 7}")
    for name, runs in results.items():
        cells = [
            f"{cell.mean():.2f}" + (f" ± {cell.std():.2f}" if len(runs) > 1 else "")
            for cell in torch.stack(runs).flatten(1).t()
        ]
        print(f"| {name} | {' | '.join(cells)} |")


def main(args):
    file_options = sensor_files.get_file_options(args)
    try:
        speed, road, first_step = load_traffic(args.data, **file_options)
        training, validation, test = split_windows(speed, first_step)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    std, mean = compute_std_mean(speed)
    errors = []
    for seed in range(args.runs):
        torch.manual_seed(seed)
        model = SpeedForecaster(road, std, mean)
        train_model(
            model,
            training,
            validation,
            epochs=args.epochs,
            seed=seed,
            device=args.device,
        )
        errors.append(compute_errors(model, test, args.device))
    if not dist.is_initialized() or dist.get_rank() == 0:
        last_value = functools.partial(repeat_last_value, default=mean)
        baseline = [compute_errors(last_value, test)]
        print_results({"last value": baseline, "ProductForecaster": errors})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the dataset directory")
    sensor_files.add_file_arguments(parser)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    if dist.is_torchelastic_launched():
        dist.init_process_group()
        if args.device.type == "cuda":
            torch.cuda.set_device(dist.get_node_local_rank())
    main(args)
    if dist.is_initialized():
        dist.destroy_process_group()
