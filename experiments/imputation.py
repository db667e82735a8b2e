"""Imputation of air quality, traffic and sea-surface temperatures, with controls.

python -m experiments.imputation DATA
"""

import functools
import time
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import Buffer

from experiments import runner
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.models import ProductImputer
from torch_geometric_product.models._gaussian_field import (
    GaussianField,
    GraphField,
    LearnedField,
    warp_frequency,
)

COLUMNS = {
    "test MAE": ("test", 3),
    "CPU seconds of the fit": ("fit_seconds", 1),
}
DEFAULT_MODEL_COLUMNS = {
    "validation MAE": ("validation", 3),
    "coverage of 90% intervals": ("coverage", 1),
}
BATCH_SIZE = 16
WINDOW_STEPS = 36  # of AQI-36's published protocol


class Split(NamedTuple):
    """Inputs and targets ``[batch, time, nodes, 1]``, with NaN for no value."""

    series: torch.Tensor
    target: torch.Tensor


class Task(NamedTuple):
    training_series: torch.Tensor
    validation: Split
    test: Split
    graph: object


class TimeField(GaussianField):
    """Time alone: each sensor has its own spectrum, and is independent."""

    def __init__(self):
        super().__init__()
        self.variance = Buffer(torch.empty(0))

    def _fit_bands(self, spectrum, weights):
        self.variance = weights @ spectrum[:, 0].abs().square() + 1e-4

    def _compute_gain(self, count):
        power, weights = self._evaluate_spectrum(count)
        return ((weights / power).t() @ self.variance.reciprocal())[:, None]

    def _build_spectral_precision(self, count):
        return self._compute_gain(count).mul

    def _correlate_noise(self, noise):
        return noise * self._compute_gain(len(noise)).rsqrt()


class SensorField(LearnedField):
    """Sensors alone: one learned covariance, and independent steps."""

    num_knots = 1
    num_bands = 1


class IsotropicField(GraphField):
    """The spectrum is one function of ``time frequency + ratio * graph frequency``.

    The function and the ratio maximize the Whittle likelihood.
    """

    num_bins = 32

    def _fit_spectrum(self, spectrum):
        coefficients = self.basis.analyze(self._split_parts(spectrum))
        power = coefficients.square().sum(2)[1:].flatten()
        candidates = []
        for ratio in np.geomspace(1e-3, 1e2, 11):
            position = self._compute_bin_position(len(spectrum), ratio)
            bins = position[1:].round().long().flatten()
            count = bins.bincount()
            used_bins = count.nonzero()[:, 0]
            log_power = (bins.bincount(power) / count)[used_bins].log()
            loss = float((count[used_bins] * log_power).sum())
            candidates.append((loss, ratio, used_bins, log_power))
        _, self.ratio, self.bins, self.log_power = min(candidates, key=lambda c: c[0])

    def _compute_bin_position(self, count, ratio):
        time_frequency = torch.linspace(0, torch.pi / 2, count).sin().square()
        graph_frequency = self.basis.frequency / self.basis.frequency.max()
        frequency = (time_frequency[:, None] + ratio * graph_frequency) / (1 + ratio)
        return warp_frequency(frequency, 1e-4) * (self.num_bins - 1)

    def _compute_gain(self, count):
        position = self._compute_bin_position(count, self.ratio)
        log_power = torch.from_numpy(np.interp(position, self.bins, self.log_power))
        return (-log_power).float().exp()[:, None, None, :, None]


class ControlImputer(ProductImputer):
    """An imputer with another field. Its intervals are neither used nor calibrated."""

    def __init__(self, field):
        super().__init__()
        self.field = field

    def _calibrate(self, windows, is_held_out):
        return torch.ones(())


MODELS = {
    "time alone": lambda _: ControlImputer(TimeField()),
    "sensors alone": lambda _: ControlImputer(SensorField()),
    "isotropic, given graph": lambda graph: ControlImputer(
        IsotropicField(ProductImputer(graph).field.basis)
    ),
    "ProductImputer(graph)": lambda graph: ControlImputer(ProductImputer(graph).field),
    "ProductImputer()": lambda _: ProductImputer(),
}


def hide_values(values, is_valid, is_hidden):
    """Return the series that a model sees, and the targets, as ``[2, time, nodes]``."""
    masks = np.stack([is_valid & ~is_hidden, is_valid & is_hidden])
    return torch.tensor(np.where(masks, values, np.nan), dtype=torch.float32)


def sample_gaps(shape, fault_probability, noise_probability):
    """Return single gaps, and faults of 12 to 47 steps (Cini et al., 2022)."""
    generator = np.random.default_rng(56789)
    is_hidden = generator.random(shape) < fault_probability
    for column in is_hidden.T:
        starts = np.flatnonzero(column)
        if len(starts):
            length = 12 + generator.integers(36)
            for start in starts:
                column[start : start + length] = True
    return is_hidden | (generator.random(shape) < noise_probability)


def split_in_order(pair, graph):
    """Use the first 72% of the steps to train, the next 8% to validate, 20% to test."""
    bounds = [round(fraction * pair.size(1)) for fraction in (0.72, 0.8)]
    training, *others = pair.tensor_split(bounds, dim=1)
    splits = [Split(*part[:, None, :, :, None]) for part in others]
    return Task(training[0], *splits, graph)


def load_air_quality(directory):
    """The test months are 3, 6, 9 and 12. The others' hidden values validate."""
    data = np.load(directory / "AQI36/aqi36.npz")
    pair = hide_values(data["pm25"], data["valid"], data["eval_mask"])
    is_test = data["month"] % 3 == 0
    bounds = np.flatnonzero(np.diff(is_test)) + 1
    segments = pair.tensor_split(bounds.tolist(), dim=1)

    def cut_windows(segments, stride):
        windows = [segment.unfold(1, WINDOW_STEPS, stride) for segment in segments]
        return Split(*torch.cat(windows, dim=1).mT[..., None])

    radians = np.radians(data["lat_lon"])
    position = radians * [1, np.cos(radians[:, 0].mean())]
    distance = np.linalg.norm(position[:, None] - position, axis=-1)
    adjacency = np.exp(-np.square(distance / distance.std()))
    return Task(
        training_series=pair[0, ~is_test],
        validation=cut_windows(segments[::2], stride=WINDOW_STEPS),
        test=cut_windows(segments[1::2], stride=5),
        graph=Factor.from_graph(adjacency * (adjacency >= 0.1)),
    )


def load_traffic(directory, probabilities, keep_duplicates=True):
    data = np.load(directory / "PEMS08/pems08.npz")
    flow = data["flow"]
    pair = hide_values(flow, flow > 0, sample_gaps(flow.shape, *probabilities))
    adjacency = np.zeros((flow.shape[1],) * 2)
    adjacency[tuple(data["edges"].T)] = 1
    nodes = [
        node
        for node, column in enumerate(flow.T)
        if keep_duplicates
        or (flow[:, :node] == column[:, None]).mean(0).max(initial=0) < 0.5
    ]
    graph = Factor.from_graph(adjacency[np.ix_(nodes, nodes)])
    return split_in_order(pair[..., nodes], graph)


def load_sea_surface(directory):
    """Every second latitude and longitude, with the gaps of both traffic tasks."""
    data = np.load(directory / "SST/sst_pacific.npz")
    is_ocean = ~data["land"][::2, ::2]
    anomaly = data["anomaly"][:, ::2, ::2][:, is_ocean]
    is_hidden = sample_gaps(anomaly.shape, 0.0015, 0.25)
    pair = hide_values(anomaly, np.isfinite(anomaly), is_hidden)
    return split_in_order(pair, ProductGraph.grid(*is_ocean.shape).subgraph(is_ocean))


POINTS = 0, 0.25
BLOCKS = 0.0015, 0.05
TASKS = {
    "aqi36": load_air_quality,
    "pems08_points": functools.partial(load_traffic, probabilities=POINTS),
    "pems08_blocks": functools.partial(load_traffic, probabilities=BLOCKS),
    "distinct_points": lambda directory: load_traffic(directory, POINTS, False),
    "distinct_blocks": lambda directory: load_traffic(directory, BLOCKS, False),
    "sea_surface": load_sea_surface,
}


def compute_mae(fill, split):
    filled = torch.cat([fill(batch) for batch in split.series.split(BATCH_SIZE)])
    return float((filled - split.target).abs().nanmean())


def compute_coverage(imputer, split):
    """Return the percentage of targets in 90% intervals, in every seventh window."""
    target = split.target[::7]
    filled, std = imputer(split.series[::7], return_std=True)
    is_covered = (filled - target).abs() <= 1.645 * std
    return 100 * float(is_covered.sum() / target.isfinite().sum())


def interpolate_in_time(series, default):
    """Interpolate each sensor linearly. One without readings gets its ``default``."""
    filled = series.numpy().copy()
    steps = np.arange(series.size(1))
    for sample in filled[..., 0]:
        for column, value in zip(sample.T, default.tolist(), strict=True):
            is_observed = ~np.isnan(column)
            if is_observed.any():
                value = np.interp(steps, steps[is_observed], column[is_observed])
            column[:] = value
    return torch.from_numpy(filled)


def evaluate_interpolation(task):
    mean = task.training_series.nanmean(0)
    error = compute_mae(lambda series: interpolate_in_time(series, mean), task.test)
    return {"name": "linear interpolation", "test": error, "fit_seconds": 0}


def evaluate_model(task, _checkpoint, model, fit_seed, **_identifiers):
    start = time.process_time()
    imputer = MODELS[model](task.graph)
    imputer.fit(task.training_series, seed=fit_seed, progress=False)
    result = {"fit_seconds": time.process_time() - start}
    result["test"] = compute_mae(imputer, task.test)
    if not isinstance(imputer, ControlImputer):
        result["validation"] = compute_mae(imputer, task.validation)
        result["coverage"] = compute_coverage(imputer, task.test)
    return result


def main(arguments=None):
    parser = runner.build_parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args(arguments)
    for name in args.tasks:
        task = TASKS[name](args.data)
        run = functools.partial(
            runner.run_cached,
            args.output / "imputation" / name,
            train=functools.partial(evaluate_model, task),
            data=runner.compute_checksum(task.training_series),
        )
        results = [
            run(model, seed, model=model, fit_seed=seed)
            for model in args.models
            for seed in range(args.runs)
        ]
        title = f"{name}, {task.training_series.size(1)} sensors"
        all_results = [evaluate_interpolation(task), *results]
        print(runner.format_table(title, all_results, COLUMNS), end="\n\n")
        calibrated = [result for result in results if "coverage" in result]
        table = runner.format_table(title, calibrated, DEFAULT_MODEL_COLUMNS)
        print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
