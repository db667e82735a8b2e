"""Fills the gaps of sensor readings, with a Gaussian field on time × sensors."""

import copy
import math
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Generator, Tensor
from torch.nn import Buffer, Module
from tqdm.auto import tqdm

from torch_geometric_product import ops
from torch_geometric_product._graph_io import Graph
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._validation import to_tensor, validate_integer
from torch_geometric_product.fourier import FourierBasis
from torch_geometric_product.models._gaussian_field import (
    MAX_LEARNED_SENSORS,
    GaussianField,
    GraphField,
    LearnedField,
    find_previous_readings,
    interpolate_linearly,
)
from torch_geometric_product.models._sensor_scaler import (
    MIN_SPARSE_READINGS,
    SensorScaler,
    find_sparse_sensors,
)
from torch_geometric_product.product import Factor, NearProductGraph, ProductGraph

_MIN_PADDING = 32  # missing steps between the end and the start of the cycle of time
_FILL_RTOL = 0.005
_VALIDATION_STEPS = 48  # of each window
_MAX_VALIDATION_VALUES = 150_000  # in all windows
_NORMAL_QUANTILE = 1.645  # the half width of a 90% interval, in standard deviations


class ProductImputer(Serializable, Module):
    r"""Fills the gaps in the readings of a sensor network, and estimates their errors.

    The scaled readings are modeled as a stationary Gaussian field on time × sensors.
    :meth:`fit` estimates its spectrum by stochastic expectation maximization, and a
    call returns the posterior mean. The imputer computes on its own device, and without
    gradients.

    Args:
        graph: The edges between the sensors: a
            :class:`~torch_geometric_product.Factor`, a ``ProductGraph``, a ``Data``, a
            networkx graph or an adjacency matrix. With ``None``, the dependencies
            between the sensors are learned. That is usually more accurate, but needs
            readings of each sensor, and at most 1,024 nodes × channels.

    Example:
        >>> series = torch.arange(200.0)[:, None].div(10).sin() * torch.arange(1, 4)
        >>> series[50:60, 0] = torch.nan
        >>> imputer = ProductImputer().fit(series, progress=False)
        >>> imputer(series)[55].round(decimals=1)
        tensor([-0.7000, -1.4000, -2.1000])
    """

    def __init__(self, graph: Factor | ProductGraph | Graph | None = None) -> None:
        super().__init__()
        self.scaler = SensorScaler()
        self.field: GaussianField = LearnedField()
        self.std_scale: Tensor = Buffer(torch.empty(0))  # empty until a fit ends
        if graph is not None:
            is_near_product = isinstance(graph, NearProductGraph)
            if is_near_product or not isinstance(graph, ProductGraph):
                graph = ProductGraph(graph)
            self.field = GraphField(FourierBasis.from_product(graph, None))
            self.to(graph[0].device)

    @torch.compiler.disable
    @torch.no_grad()
    def fit(self, series: ArrayLike, *, seed: int = 0, progress: bool = True) -> Self:
        """Fit the scaling, the field and the width of the intervals.

        Args:
            series: ``[time, nodes]`` or ``[time, nodes, channels]`` at regular steps,
                with NaN where a reading is missing.
            seed: Determines the samples of the fit, and the readings that are held out
                to calibrate the intervals.
            progress: Whether to show a progress bar.
        """
        generator = Generator().manual_seed(validate_integer(seed, "seed", 0, 2**63))
        readings = self._to_canonical(_validate_series(series, max_dims=3))
        basis = getattr(self.field, "basis", None)
        _validate_sensor_count(readings, basis)
        with ops.disable_autocast(readings):
            self.scaler.fit(readings[:, 0], basis)
            self.std_scale = self.std_scale.new_empty(0)
            x, is_observed = self._encode(readings)
            is_reading = is_observed[: len(readings), 0]
            steps, is_held_out = _sample_validation_values(is_reading, generator)
            is_training = is_observed.clone()
            is_training[steps, 0] &= ~is_held_out
            estimate = interpolate_linearly(x, is_training)
            # A few readings would bias the mean, which EM corrects only slowly.
            is_sparse = find_sparse_sensors(readings[:, 0]).flatten()
            # With even fewer, the mean would follow the noise of the samples.
            has_fixed_mean = is_reading.sum(0) < MIN_SPARSE_READINGS
            self.field.fit(estimate - estimate.mean(0).where(is_sparse, 0))

            def refit_field(mask: Tensor) -> None:
                self.field.refit(x, mask, generator)
                self.field.mean.masked_fill_(has_fixed_mean, 0)

            count = _count_iterations(is_reading)
            for _ in tqdm(range(count), "Fitting", leave=False, disable=not progress):
                refit_field(is_training)
            std_scale = self._calibrate(readings[steps, 0], is_held_out)
            refit_field(is_observed)
        self.std_scale = std_scale
        return self

    @torch.compiler.disable
    @torch.no_grad()
    def forward(self, series: ArrayLike, return_std: bool = False) -> Any:
        """Return ``series`` with its gaps filled, as a tensor or else as an array.

        Args:
            series: Readings of the fitted sensors, for any number of steps. It may also
                be a batch ``[batch, time, nodes, channels]``.
            return_std: Whether to return ``(filled, std)``. Then ``filled ± 1.645 std``
                is a 90% interval, and ``std`` is 0 for the given readings.
        """
        if self.std_scale.numel() == 0:
            raise RuntimeError(
                "the imputer is not fitted; call fit(series) or load_state_dict first"
            )
        values = _validate_series(series, max_dims=4)
        readings = self._to_canonical(values)
        if readings.shape[2:] != self.scaler.origin.shape:
            raise ValueError(
                f"series has {list(readings.shape[2:])} nodes and channels, but the "
                f"imputer was fitted to {list(self.scaler.origin.shape)}; pass the "
                "same sensors in the same order, with time as the first dimension"
            )
        with ops.disable_autocast(readings):
            x, is_observed = self._fill_encoded(readings)
            estimate = _from_canonical(self._decode(x, readings), values)
            results = [estimate.where(values.isnan(), values)]
            if return_std:
                std = self.std_scale * self._estimate_std(x, is_observed, readings)
                results.append(_from_canonical(std, values).where(values.isnan(), 0))
        outputs = [r if isinstance(series, Tensor) else r.numpy() for r in results]
        return tuple(outputs) if return_std else outputs[0]

    def _to_canonical(self, values: Tensor) -> Tensor:
        """Return ``[time, batch, nodes, channels]``, on the imputer's device."""
        device = self.std_scale.device
        dtype = ops.get_accumulator_dtype(values.dtype)
        if device.type == "mps":
            dtype = torch.float32
        values = values.to(dtype).to(device)
        if values.dim() == 4:
            return values.transpose(0, 1).contiguous()
        return values.reshape(values.size(0), 1, values.size(1), -1)

    def _encode(self, readings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the field's signal, and where it is observed."""
        is_observed = (~readings.isnan() & ~self.scaler.is_constant).flatten(2)
        x = self.scaler.encode(readings).flatten(2).where(is_observed, 0)
        if not x.abs().max() < 1e15:
            raise ValueError(
                "series has readings over 1e15 times as far apart as those that were "
                "fitted; mark missing readings with NaN"
            )
        return _pad_to_cycle(x, is_observed)

    def _fill_encoded(self, readings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean like ``readings``, and the mask of the cycle."""
        x, is_observed = self._encode(readings)
        x = self.field.fill(x, is_observed, _FILL_RTOL)
        return x[: len(readings)].reshape(readings.shape), is_observed

    def _decode(self, x: Tensor, readings: Tensor) -> Tensor:
        # The field does not model a constant sensor, so it is interpolated in time.
        offset = self.scaler.decode(x)
        if self.scaler.is_constant.any():
            own_offset = (readings - self.scaler.origin).flatten(2)
            own_offset = interpolate_linearly(own_offset, ~own_offset.isnan())
            offset = own_offset.reshape(x.shape).where(self.scaler.is_constant, offset)
        return self.scaler.origin + offset

    def _estimate_std(self, x: Tensor, is_observed: Tensor, readings: Tensor) -> Tensor:
        variance = self.field.estimate_variance(is_observed)
        spread = variance[: len(x)].sqrt().reshape(x.shape)
        std = (self.scaler.decode(x + spread) - self.scaler.decode(x - spread)) / 2
        own_std = (readings - self.scaler.origin).square().nanmean(0).sqrt()
        return own_std.nan_to_num().where(self.scaler.is_constant, std)

    def _calibrate(self, windows: Tensor, is_held_out: Tensor) -> Tensor:
        """Return the factor on std with which intervals cover 90% of these readings."""
        is_held_out = is_held_out.reshape(windows.shape)
        if is_held_out.sum() < 10:
            return self.std_scale.new_ones(())
        readings = windows.masked_fill(is_held_out, torch.nan)
        x, is_observed = self._fill_encoded(readings)
        error = (self._decode(x, readings) - windows).abs()
        ratio = (error / self._estimate_std(x, is_observed, readings))[is_held_out]
        quantile = ratio.float().sort().values[math.floor(0.9 * len(ratio))]
        return quantile / _NORMAL_QUANTILE

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        stored = {
            key.removeprefix(prefix): value
            for key, value in state.items()
            if key.startswith(prefix)
        }
        if stored:  # otherwise torch reports the missing keys
            self._validate_state(stored)
            # The shapes of the buffers depend on the fitted series.
            for path, buffer in list(self.named_buffers()):
                owner, _, name = path.rpartition(".")
                value = stored[path].to(buffer.device).clone()
                setattr(self.get_submodule(owner), name, value)
        super()._load_from_state_dict(state, prefix, *arguments)

    def _validate_state(self, state: dict[str, Any]) -> None:
        """Raise ``RuntimeError``, as torch does, unless all of ``state`` can load."""
        invalid_keys = state.keys() ^ self.state_dict().keys()
        invalid_keys |= {key for key in state if not isinstance(state[key], Tensor)}
        if invalid_keys:
            raise RuntimeError(
                f"the keys {sorted(invalid_keys)} of state_dict are missing, "
                "unexpected or not tensors; create ProductImputer with the graph "
                "argument of the stored imputer, and load its complete state dict"
            )
        if not isinstance(self.field, GraphField):
            return
        basis = copy.copy(self.field.basis)
        stored = {key: state[f"field.basis.{key}"] for key in basis.state_dict()}
        basis.load_state_dict(stored)
        loaded = basis.state_dict()
        if not all(value.equal(stored[key].to(value)) for key, value in loaded.items()):
            raise RuntimeError(
                "the eigenvectors in state_dict belong to another graph, or were "
                "rounded or scaled; create ProductImputer with the graph of the stored "
                "imputer, and load its unmodified state dict"
            )


def _pad_to_cycle(x: Tensor, is_observed: Tensor) -> tuple[Tensor, Tensor]:
    """Append missing steps, to an even number of steps that has a fast FFT.

    If a sensor drifts, its last reading is far from its first. The padding then grows
    to about the steps that a random walk needs between them, so that neither end of the
    series biases a gap at the other.
    """
    from scipy.fft import next_fast_len  # slow to import

    first = is_observed.int().argmax(0, keepdim=True)
    last = find_previous_readings(is_observed)[-1:].relu()
    drift = float((x.gather(0, last) - x.gather(0, first)).abs().max())
    min_padding = max(min(drift**2 / 4, len(x) / 2), _MIN_PADDING)
    steps = 2 * next_fast_len(math.ceil((len(x) + min_padding) / 2), real=True)
    padding = 0, 0, 0, 0, 0, steps - len(x)
    return F.pad(x, padding), F.pad(is_observed, padding)


def _sample_validation_values(
    is_observed: Tensor, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Return the steps ``[length, count]`` of some windows, and a mask to hold out.

    The mask has the gaps of other windows, so that it resembles the real gaps.
    """
    mask = is_observed.cpu()
    length = min(len(mask), _VALIDATION_STEPS)
    windows = torch.arange(len(mask), device="cpu").unfold(0, length, length)
    windows = windows[mask[windows].any((1, 2))]
    windows = windows[torch.randperm(len(windows), generator=generator, device="cpu")]
    count = min(len(windows) // 2, _MAX_VALIDATION_VALUES // (length * mask.size(1)))
    steps = windows[: max(count, 1)].t()
    other_steps = windows.flip(0)[: max(count, 1)].t()
    noise = torch.rand(mask[steps].shape, generator=generator, device="cpu")
    is_held_out = mask[steps] & (~mask[other_steps] | (noise < 0.05))
    return steps.to(is_observed.device), is_held_out.to(is_observed.device)


def _count_iterations(is_observed: Tensor) -> int:
    """Each iteration shrinks the estimate's bias by about the fraction of gaps."""
    gap_fraction = min(max(1 - float(is_observed.float().mean()), 0.1), 0.85)
    return math.ceil(math.log(0.07, gap_fraction))


def _from_canonical(result: Tensor, like: Tensor) -> Tensor:
    return result.transpose(0, 1).reshape(like.shape).to(like.device).to(like.dtype)


def _validate_series(series: ArrayLike, max_dims: int) -> Tensor:
    if isinstance(series, np.ma.MaskedArray):
        series = np.where(np.ma.getmaskarray(series), np.nan, series.data)
    values = to_tensor(series, "series")
    is_real_and_dense = values.layout == torch.strided and not values.is_complex()
    if not 2 <= values.dim() <= max_dims or not values.numel() or not is_real_and_dense:
        raise ValueError(
            "series must be real, dense and not empty, with shape [time, nodes] or "
            f"[time, nodes, channels], but is {values.dtype} {list(values.shape)}"
        )
    if values.isinf().any():
        raise ValueError("series holds infinite values; mark missing readings with NaN")
    if not values.is_floating_point():
        return values.double() if values.is_cpu else values.float()
    return values


def _validate_sensor_count(readings: Tensor, basis: FourierBasis | None) -> None:
    num_nodes, channels = readings.shape[2:]
    if basis is None and num_nodes * channels > MAX_LEARNED_SENSORS:
        raise ValueError(
            f"series has {num_nodes:,} nodes × {channels:,} channels, but the limit "
            f"without a graph is {MAX_LEARNED_SENSORS:,}; pass ProductImputer(graph), "
            "and check that time is the first dimension"
        )
    if basis is not None and num_nodes != basis.num_nodes:
        raise ValueError(
            f"series has {num_nodes:,} nodes, but graph has {basis.num_nodes:,}; pass "
            f"it as [time, {basis.num_nodes}] or [time, {basis.num_nodes}, channels]"
        )
