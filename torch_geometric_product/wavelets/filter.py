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
    compute_truncation_error,
)
from torch_geometric_product.wavelets.stages import MULTIRESOLUTION_VERSION

type Basis = SpectralBasis[WaveletAxis]

_MODERATE_DEGREE = 64
_PAPER_GRADIENT_DEGREE = 500  # the paper's fit is inexact at low frequencies

# Errors, as fractions of the tolerance:
_POLYNOMIAL_ERROR = 0.05  # that the degree is chosen for
_MODERATE_ERROR = 0.25  # below it at _MODERATE_DEGREE, a polynomial is preferred
_WAVELET_ERROR = 0.85  # leaves a margin for the variance of the measurement

_RESOLUTION = 2e-6  # the narrowest window at 0 that MAX_DEGREE fits, relative to bound
_MAX_PROBE_ENTRIES = 2**19
_MAX_PLANS = 1024
_PREFIX_COUNT = NODE_COUNT // 3  # the points that test if a response is elementwise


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

        def sample_response(count: int) -> Tensor:
            points = self._points[:count].clone()
            gain = evaluate_response(response, [points], z.size(-1))
            if not gain.is_floating_point():
                gain = gain.to(self._points.dtype)
            return gain

        def read_samples(gain: Tensor) -> Tensor:
            with suspend_tracing():
                if is_exporting():
                    gain = sample_response(len(gain))
                return _unwrap_samples(gain)

        gain = sample_response(len(self._points))
        plan = self._get_plan(
            basis=basis,
            gain=read_samples(gain),
            sample_prefix=lambda: read_samples(sample_response(_PREFIX_COUNT)),
            tolerance=tolerance,
        )
        if gain.requires_grad and plan != _WAVELETS_ONLY:
            return self._run_differentiable_plan(z, basis=basis, plan=plan, gain=gain)
        return self._run_plan(z, basis=basis, plan=plan, gain=gain)

    def _run_differentiable_plan(
        self, z: Tensor, *, basis: Basis, plan: _Plan, gain: Tensor
    ) -> Tensor:
        """Run ``plan``, which fits g, such that it also fits the derivatives of g.

        A derivative may have a longer range than g. A second run, whose value is zero,
        gives the wavelets the low frequencies of the polynomial's truncation error. It
        leaves the gradient of a derivative that the polynomial fits unchanged.
        """
        if not _has_exact_fathers(basis):
            plan = plan._replace(degree=max(plan.degree, _PAPER_GRADIENT_DEGREE))
            return self._run_plan(z, basis=basis, plan=plan, gain=gain)
        degree = max(plan.degree, _MODERATE_DEGREE)
        y = self._run_plan(z, basis=basis, plan=_Plan(degree, plan.cutoff), gain=gain)
        weight = self._compute_polynomial_weight(plan.cutoff)[:, None]
        perturbation = (gain - gain.detach()).to(weight.dtype) * weight
        error = compute_truncation_error(perturbation[:NODE_COUNT], degree)
        nearest = self._operator.find_nearest_nodes(self._points[NODE_COUNT:])
        error = torch.cat([error, error[nearest]])
        cutoff = self._operator.bound * (3 / degree) ** 2  # which degree resolves
        return y + self._run_plan(
            z, basis=basis, plan=_Plan(degree, cutoff), gain=error
        )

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

    def _get_plan(
        self,
        *,
        basis: Basis,
        gain: Tensor,
        sample_prefix: Callable[[], Tensor],
        tolerance: float,
    ) -> _Plan:
        if gain.numel() == 0:
            return _WAVELETS_ONLY
        with suspend_tracing():
            samples = gain[:NODE_COUNT].cpu().contiguous().view(-1).view(torch.uint8)
            key = hash((to_array(samples).tobytes(), gain.dtype, tolerance))
        if (plan := self._plans.get(key)) is not None:
            return plan
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        prefix = sample_prefix()  # outside suspend_tracing, as vmap may batch response
        with suspend_tracing():
            _validate_elementwise(gain, prefix)
            plan = self._plans[key] = self._choose_plan(basis, gain, tolerance)
        return plan

    def _choose_plan(self, basis: Basis, gain: Tensor, tolerance: float) -> _Plan:
        """Prefer a moderate degree, then the wavelets, and then a high degree."""
        if self._operator.bound == 0:
            return _WAVELETS_ONLY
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
        if _has_exact_fathers(basis):
            cutoffs.append(_RESOLUTION * self._operator.bound)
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


def _has_exact_fathers(basis: Basis) -> bool:
    """Return whether the father wavelets span the null space of the Laplacian."""
    return all(axis.version == MULTIRESOLUTION_VERSION for axis in basis.axes)


def _validate_elementwise(gain: Tensor, prefix: Tensor) -> None:
    """Compare ``gain`` with ``prefix``, the response to only the first points."""
    rtol = max(1e-3, 4 * torch.finfo(gain.dtype).eps)
    if ((gain[: len(prefix)] - prefix).abs() > rtol * gain.abs().amax()).any():
        raise ValueError(
            "response must be elementwise; to scale each wavelet, use "
            "synthesize(gain * analyze(x))"
        )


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
