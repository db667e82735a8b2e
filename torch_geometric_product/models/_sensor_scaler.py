"""Maps each sensor's readings to values of a similar scale and a constant variance."""

import torch
from torch import Tensor
from torch.nn import Buffer, Module

from torch_geometric_product.fourier import FourierBasis
from torch_geometric_product.models._gaussian_field import (
    find_previous_readings,
    interpolate_linearly,
)

_EXPONENTS = 1.0, 0.75, 0.5, 0.25
MIN_SPARSE_READINGS = 10  # below which only a graph can describe a sparse sensor


class SensorScaler(Module):
    """A Box-Cox transform of each sensor, and then a standardization.

    Readings have shape ``[..., nodes, channels]``. The transform is linear below the
    lowest fitted reading, so it is defined and invertible for all real numbers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.exponent: Tensor = Buffer(torch.empty(0))  # one for each channel
        self.origin: Tensor = Buffer(torch.empty(0))
        self.unit: Tensor = Buffer(torch.empty(0))
        self.mean: Tensor = Buffer(torch.empty(0))
        self.scale: Tensor = Buffer(torch.empty(0))
        self.is_constant: Tensor = Buffer(torch.empty(0, dtype=torch.bool))

    def fit(self, series: Tensor, basis: FourierBasis | None) -> None:
        """Fit ``[steps, nodes, channels]``.

        ``basis`` interpolates the statistics of sparse sensors and of empty ones.
        """
        count = (~series.isnan()).sum(0)
        is_sparse = find_sparse_sensors(series)
        origin = series.nan_to_num(torch.inf).amin(0)
        unit = 0.1 * (series - origin).nanmean(0)
        is_constant = unit == 0
        unit = unit.masked_fill(is_constant, 1)
        values = ((series - origin) / unit).float()
        previous = values.gather(0, find_previous_readings(~values.isnan()).relu())
        exponent = _select_exponent(values[1:], previous[:-1])
        values = _apply_box_cox(values, exponent)
        changes = values[1:] - _apply_box_cox(previous[:-1], exponent)
        scale = changes.square().nanmean(0).sqrt().masked_fill(is_constant, 1)
        if basis is None:
            _reject_sparse_sensors(is_sparse & (count > 0), count)
            scale = _correct_sparse_scale(
                values, scale, is_sparse=is_sparse, is_constant=is_constant
            )
        statistics = torch.stack([origin, unit.log(), values.nanmean(0), scale.log()])
        # The second iteration covers components whose only readings are sparse.
        for is_unknown in is_sparse | (count == 0), count == 0:
            if basis is not None and is_unknown.any():
                is_known = ~is_unknown & ~is_constant
                estimates = _extend_statistics(statistics, is_known, basis)
                is_estimated = is_unknown & ~estimates[0].isnan()
                statistics = estimates.where(is_estimated, statistics)
                is_constant = is_constant & ~is_estimated
        _reject_empty_sensors(statistics[1].isnan())
        self.exponent = exponent
        self.origin = statistics[0].clone()
        self.unit = statistics[1].exp()
        self.mean = statistics[2].float().clone()
        self.scale = statistics[3].exp().float()
        self.is_constant = is_constant

    def encode(self, series: Tensor) -> Tensor:
        values = ((series - self.origin) / self.unit).float()
        values = (_apply_box_cox(values, self.exponent) - self.mean) / self.scale
        return values.float()

    def decode(self, x: Tensor) -> Tensor:
        """Undo ``encode``, but leave out ``origin``, which would round differences."""
        values = x * self.scale + self.mean
        growth = (1 + self.exponent * values.relu()) ** (1 / self.exponent) - 1
        return (growth + values.clamp(max=0)) * self.unit


def find_sparse_sensors(series: Tensor) -> Tensor:
    """Return which sensors have under half of their channel's median reading count."""
    count = (~series.isnan()).sum(0)
    return 2 * count < count.median(0).values


def _apply_box_cox(values: Tensor, exponent: Tensor | float) -> Tensor:
    growth = (exponent * values.relu().log1p()).expm1() / exponent
    return growth + values.clamp(max=0)


def _select_exponent(values: Tensor, previous: Tensor) -> Tensor:
    """Return each channel's most likely exponent, if the changes are Laplacian."""
    has_pair = ~(values + previous).isnan()
    log_slope = values.log1p().where(has_pair, 0).sum(0)
    losses = []
    for exponent in _EXPONENTS:
        changes = _apply_box_cox(values, exponent) - _apply_box_cox(previous, exponent)
        log_scale = changes.abs().nanmean(0).log().nan_to_num(neginf=0)
        losses.append((has_pair.sum(0) * log_scale - (exponent - 1) * log_slope).sum(0))
    return values.new_tensor(_EXPONENTS)[torch.stack(losses).argmin(0)]


def _correct_sparse_scale(
    values: Tensor, scale: Tensor, *, is_sparse: Tensor, is_constant: Tensor
) -> Tensor:
    """Convert each sparse sensor's RMS change between readings to a lag of one step.

    The divisor is the other sensors' median scaled RMS change between the same steps.
    """
    is_corrected = is_sparse & ~is_constant & ~scale.isnan()
    if not is_corrected.any():
        return scale
    is_observed = ~values.isnan()
    reference = interpolate_linearly(values / scale, is_observed)
    reference = reference.masked_fill(is_sparse | is_constant, torch.nan)
    divisor = torch.ones_like(scale)
    for node, channel in is_corrected.nonzero().tolist():
        changes = reference[..., channel][is_observed[:, node, channel]].diff(dim=0)
        divisor[node, channel] = changes.square().mean(0).sqrt().nanmedian()
    return scale / divisor.nan_to_num(1).clamp(min=1)


def _extend_statistics(
    statistics: Tensor, is_known: Tensor, basis: FourierBasis
) -> Tensor:
    """Interpolate on the graph. The result is NaN where no known node is reachable."""
    center = statistics.where(is_known, torch.nan).nanmean(1, keepdim=True)
    signals = torch.cat([statistics - center, torch.ones_like(statistics[:1])])
    gain = 1e-3 / basis.frequency.max().clamp(min=1e-30)
    signals = basis.interpolate(signals, is_known[None], lambda *f: gain * sum(f))
    return (signals[:-1] + center).where(signals[-1] > 0.5, torch.nan)


def _reject_sparse_sensors(is_sparse: Tensor, count: Tensor) -> None:
    is_rejected = is_sparse & (count < MIN_SPARSE_READINGS)
    if is_rejected.any():
        node, channel = is_rejected.nonzero()[0].tolist()
        raise ValueError(
            f"series has only {int(count[node, channel])} reading(s) of node {node} in "
            f"channel {channel}, but the minimum without a graph is "
            f"{MIN_SPARSE_READINGS} or half of the median count; remove the node, or "
            "pass a graph"
        )


def _reject_empty_sensors(is_empty: Tensor) -> None:
    if is_empty.any():
        node, channel = is_empty.nonzero()[0].tolist()
        raise ValueError(
            f"series has no reading of node {node} in channel {channel}; remove the "
            "node, or pass a graph that connects it to nodes whose readings vary"
        )
