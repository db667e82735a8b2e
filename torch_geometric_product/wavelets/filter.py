r"""Computes :math:`g(L) x` with a polynomial, or with wavelets where they are accurate.

Wavelets resolve frequency on a logarithmic scale, so they suit long-range filters, for
which a polynomial needs a high degree. Their error depends on the graph and on the fit,
so it is measured for each response.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_geometric_product._compat import is_exporting, suspend_tracing, to_array
from torch_geometric_product._spectral_basis import SpectralBasis, evaluate_response
from torch_geometric_product.wavelets.axis import WaveletAxis
from torch_geometric_product.wavelets.chebyshev import (
    MAX_DEGREE,
    NODE_COUNT,
    ChebyshevOperator,
    compute_coefficients,
)
from torch_geometric_product.wavelets.stages import MULTIRESOLUTION_VERSION

type Basis = SpectralBasis[WaveletAxis]

_MODERATE_DEGREE = 64

# Errors, as fractions of the tolerance:
_POLYNOMIAL_ERROR = 0.05  # that the degree is chosen for
_MODERATE_ERROR = 0.25  # below it at _MODERATE_DEGREE, a polynomial is preferred
_WAVELET_ERROR = 0.85  # leaves a margin for the variance of the measurement

_RESOLUTION = 2e-6  # the narrowest window at 0 that MAX_DEGREE fits, relative to bound
_MAX_PROBE_ENTRIES = 2**19
_MAX_PLANS = 1024


class _Plan(NamedTuple):
    """A polynomial of ``degree`` applies ``w g``, and the wavelets ``(1 - w) g``.

    The weight w rises smoothly from 0 to 1 around the frequency ``cutoff``. It is 1
    everywhere if ``cutoff`` is 0, and 0 everywhere if ``cutoff`` is infinite.
    """

    degree: int
    cutoff: float


_WAVELETS_ONLY = _Plan(degree=0, cutoff=math.inf)


class SpectralFilter:
    """The Laplacian of one basis, and the plans of the responses that it has seen."""

    def __init__(self, basis: Basis) -> None:
        laplacians = [axis.identify_laplacian()[0] for axis in basis.axes]
        self._operator = ChebyshevOperator(laplacians)
        frequency = basis._order.to_canonical(basis.frequency[:, None]).flatten()
        nodes = self._operator.compute_nodes().to(frequency.dtype)
        self._points = torch.cat([nodes.to(frequency.device), frequency])
        self._plans: dict[int, _Plan] = {}

    def apply(
        self,
        z: Tensor,
        *,
        basis: Basis,
        response: Callable[[Tensor], Tensor],
        tolerance: float,
    ) -> Tensor:
        """Return ``g(L) z``, for z of shape ``[batch, *shape, C]``."""

        def sample_response() -> Tensor:
            gain = evaluate_response(response, [self._points.clone()], z.size(-1))
            if not gain.is_floating_point():
                gain = gain.to(self._points.dtype)
            return gain

        gain = sample_response()
        with suspend_tracing():
            samples = sample_response() if is_exporting() else gain
            plan = self._get_plan(basis, _unwrap_samples(samples), tolerance)
        if gain.requires_grad:  # the derivative of g may need a higher degree than g
            plan = plan._replace(degree=max(plan.degree, _MODERATE_DEGREE))
        return self._run_plan(z, basis=basis, plan=plan, gain=gain)

    def _run_plan(
        self, z: Tensor, *, basis: Basis, plan: _Plan, gain: Tensor
    ) -> Tensor:
        """Take ``gain [points, C]``, or ``[points, batch, 1]`` for a g each sample."""
        if plan.cutoff == math.inf:
            return _apply_wavelets(basis, gain[NODE_COUNT:], z)
        gain = gain.to(self._points.dtype)
        weight = self._compute_polynomial_weight(plan.cutoff)
        weight = weight.view(-1, *[1] * (gain.dim() - 1))
        coefficients = compute_coefficients((gain * weight)[:NODE_COUNT])
        y = self._operator.apply_series(
            _align_gain(coefficients[: plan.degree + 1], z), z
        )
        if plan.cutoff == 0:
            return y
        return y + _apply_wavelets(basis, (gain * (1 - weight))[NODE_COUNT:], z)

    def _compute_polynomial_weight(self, cutoff: float) -> Tensor:
        """Return ``(1 - exp(-f / cutoff))²`` at each point f."""
        if cutoff == 0:
            return torch.ones_like(self._points)
        return (-self._points / cutoff).expm1().square()

    def _get_plan(self, basis: Basis, gain: Tensor, tolerance: float) -> _Plan:
        if self._operator.bound == 0 or gain.numel() == 0:
            return _WAVELETS_ONLY
        samples = gain[:NODE_COUNT].cpu().contiguous().view(-1).view(torch.uint8)
        key = hash((to_array(samples).tobytes(), gain.dtype, tolerance))
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._choose_plan(basis, gain, tolerance)
        return plan

    def _choose_plan(self, basis: Basis, gain: Tensor, tolerance: float) -> _Plan:
        """Prefer a moderate degree, then the wavelets, and then a high degree."""
        is_finite = gain.isfinite().all(1)
        if not is_finite.all():
            raise ValueError(
                f"response must be finite at all frequencies from 0 to "
                f"{self._operator.bound:.3g}, but is not at "
                f"{self._points[~is_finite][0]:.3g}; use torch.where, or add a shift"
            )
        accurate = self._plan_polynomial(basis, gain, tolerance)
        if accurate.degree <= _MODERATE_DEGREE and accurate.cutoff == 0:
            return accurate

        run_plan = functools.partial(
            self._run_plan, _draw_probes(basis), basis=basis, gain=gain[:, :, None]
        )
        expected = run_plan(plan=accurate)
        budget = tolerance * _compute_rms(gain[NODE_COUNT:].to(expected.dtype))

        def is_within(plan: _Plan, fraction: float) -> bool:
            error = (run_plan(plan=plan) - expected).flatten(1).t()
            return bool((_compute_rms(error) <= fraction * budget).all())

        if is_within(_Plan(_MODERATE_DEGREE, 0), _MODERATE_ERROR):
            return accurate
        if is_within(_WAVELETS_ONLY, _WAVELET_ERROR):
            return _WAVELETS_ONLY
        return accurate

    def _plan_polynomial(self, basis: Basis, gain: Tensor, tolerance: float) -> _Plan:
        """Return the lowest degree that bounds the error at every frequency."""
        epsilon = torch.finfo(gain.dtype).eps
        gain = gain.cpu().double()
        rms = _compute_rms(gain[:NODE_COUNT])
        # At the graph's own frequencies, it is the norm of filtered white noise.
        scale = rms.minimum(_compute_rms(gain[NODE_COUNT:]))
        cutoffs = [0.0]
        if all(axis.version == MULTIRESOLUTION_VERSION for axis in basis.axes):
            cutoffs.append(_RESOLUTION * self._operator.bound)  # fathers are exact
        for cutoff in cutoffs:
            weight = self._compute_polynomial_weight(cutoff).cpu()
            values = (gain * weight[:, None])[:NODE_COUNT]
            coefficients = compute_coefficients(values)
            noise = epsilon / 10 * values.abs().amax(0)
            tail = (coefficients.abs() - noise).clamp(min=0).flip(0).cumsum(0)
            is_needed = (tail > _POLYNOMIAL_ERROR * tolerance * scale).any(1)
            degree = max(int(is_needed.sum()) - 1, 0)
            if degree <= MAX_DEGREE:
                return _Plan(degree, cutoff)
        if (coefficients[MAX_DEGREE:].norm(dim=0) > tolerance * rms).any():
            raise ValueError(
                f"response varies too fast: a polynomial of degree {MAX_DEGREE:,} does "
                f"not reach tolerance={tolerance}; smooth response, or raise tolerance"
            )
        return _Plan(MAX_DEGREE, cutoff)


def _apply_wavelets(basis: Basis, gain: Tensor, z: Tensor) -> Tensor:
    gain = gain.to(z.dtype)
    if gain.dim() == 3:
        gain = gain.transpose(0, 1)
    gain = gain.unflatten(-2, basis.shape)
    return basis._synthesize_grid(basis._analyze_grid(z) * gain)


def _align_gain(gain: Tensor, z: Tensor) -> Tensor:
    """Reshape ``[K, batch, 1]`` so that each of its K rows broadcasts against z."""
    if gain.dim() == 2:
        return gain
    return gain.view(*gain.shape, *[1] * (z.dim() - 2))


def _unwrap_samples(gain: Tensor) -> Tensor:
    """Return plain values. The samples of a ``vmap`` become further channels."""
    values = torch.func.debug_unwrap(gain).detach()
    return values.movedim(values.shape.index(len(gain)), 0).flatten(1)


def _draw_probes(basis: Basis) -> Tensor:
    """Return white noise of shape ``[1, *shape, probes]``, the same in every call."""
    count = min(max(_MAX_PROBE_ENTRIES // basis.num_nodes, 2), 16)
    generator = torch.Generator().manual_seed(0)
    probes = torch.randn(1, *basis.shape, count, generator=generator, device="cpu")
    return probes.to(basis.axes[0].frequency)


def _compute_rms(values: Tensor) -> Tensor:
    return values.square().mean(0).sqrt()
