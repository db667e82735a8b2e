"""Stationary Gaussian fields on the product of a cycle of time steps and the sensors.

Signals have shape ``[steps, batch, sensors]``, with an even number of steps. The FFT
over time makes the precision block diagonal, with one Hermitian matrix for each
frequency ω: ``Q(ω) = Σₖ hₖ(ω) Pₖ / power(ω)``. The weights hₖ interpolate between a few
frequency bands, and each subclass has its own model of a band's precision Pₖ.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor
from torch.nn import Buffer, Module

from torch_geometric_product.fourier import FourierBasis
from torch_geometric_product.fourier.solver import solve_conjugate_gradients

type Operator = Callable[[Tensor], Tensor]

MAX_LEARNED_SENSORS = 1_024  # each band has a dense complex matrix
_MAX_ITERATIONS = 20_000
_FIT_RTOL = 0.02
_SAMPLE_RTOL = 0.01
_NUM_SAMPLES = 16
_CHUNK_VALUES = 2**17  # of the samples that are solved together
_DIAGONAL_SAMPLE_STEPS = 2_048
_RIDGE = 0.01  # on each band's correlations, which duplicate sensors make singular
_MIN_VARIANCE = 1e-4  # of a band, whose mean variance is about 1


class GaussianField(Module):
    """A field that is fitted to a complete signal, and then conditioned on readings."""

    num_knots = 14  # of log_power
    num_bands = 5

    def __init__(self) -> None:
        super().__init__()
        self.mean: Tensor = Buffer(torch.empty(0))
        self.log_power: Tensor = Buffer(torch.empty(0))
        self.diagonal: Tensor = Buffer(torch.empty(0))  # the precision of each sensor

    def fit(self, x: Tensor) -> None:
        """Estimate the mean and the precision from a signal without gaps."""
        self.mean = x.mean((0, 1))
        self._fit_spectrum(torch.fft.rfft(x - self.mean, dim=0, norm="ortho"))
        generator = Generator().manual_seed(0)
        sample = self.sample((_DIAGONAL_SAMPLE_STEPS, 1, x.size(2)), generator)
        gradient = self._build_precision(len(sample))(sample)
        self.diagonal = gradient.square().mean((0, 1))

    def refit(self, x: Tensor, is_observed: Tensor, generator: Generator) -> None:
        """Fit a sample of the posterior: one step of stochastic EM.

        The sample's noise keeps the variance from collapsing where most values are
        missing. With fewer gaps, less noise gives a more accurate estimate.
        """
        noise_scale = (2 - 2 * is_observed.float().mean()).clamp(max=1)
        sample = noise_scale * self.sample(x.shape, generator)
        self.fit(sample + self.fill(x - sample, is_observed, _FIT_RTOL))

    def sample(self, shape: Sequence[int], generator: Generator) -> Tensor:
        """Return a random signal of the field, without its mean."""
        spectrum_shape = shape[0] // 2 + 1, *shape[1:]
        noise = torch.randn(
            spectrum_shape, generator=generator, dtype=torch.complex64, device="cpu"
        )
        spectrum = self._correlate_noise(noise.to(self.mean.device))
        spectrum[:: len(spectrum) - 1] *= math.sqrt(2)  # irfft reads their real parts
        return torch.fft.irfft(spectrum, dim=0, norm="ortho").contiguous()

    def fill(self, x: Tensor, is_observed: Tensor, rtol: float) -> Tensor:
        """Return the posterior mean, given the observed values of ``x``."""
        multiply = self._build_precision(len(x))
        mean = self.mean.float()
        estimate = interpolate_linearly(x - mean, is_observed)
        correction = solve_conjugate_gradients(
            multiply=multiply,
            rhs=multiply(estimate),
            preconditioner=~is_observed / self.diagonal.float(),
            dims=(0, 2),
            tolerance=lambda _: rtol,
            max_iterations=_MAX_ITERATIONS,
        )
        return mean + estimate - correction

    def estimate_variance(self, is_observed: Tensor) -> Tensor:
        """Return the mean squared error of ``fill`` in the gaps of random signals."""
        multiply = self._build_precision(len(is_observed))
        generator = Generator().manual_seed(0)
        # An isolated gap's error has a known variance, so only the rest is sampled.
        isolated_variance = self.diagonal.float().reciprocal()
        variance = isolated_variance.expand_as(is_observed)
        chunk_size = max(_CHUNK_VALUES // is_observed.numel(), 1)
        for start in range(0, _NUM_SAMPLES, chunk_size):
            count = min(chunk_size, _NUM_SAMPLES - start)
            mask = is_observed.repeat(1, count, 1)
            sample = self.sample(mask.shape, generator)
            x = sample + self.mean.float()
            error = x - self.fill(x, mask, _SAMPLE_RTOL)
            error -= multiply(sample) * isolated_variance
            squares = error.square().unflatten(1, (count, -1))
            variance = variance + squares.sum(1) / _NUM_SAMPLES
        return variance

    def _build_precision(self, steps: int) -> Operator:
        operator = self._build_spectral_precision(steps // 2 + 1)

        def multiply(x: Tensor) -> Tensor:
            product = operator(torch.fft.rfft(x, dim=0).contiguous())
            return torch.fft.irfft(product, dim=0).contiguous()

        return multiply

    def _fit_spectrum(self, spectrum: Tensor) -> None:
        power = torch.view_as_real(spectrum).square().sum(-1).mean((1, 2))
        knot_position, band_position = self._compute_positions(len(spectrum))
        power = _compute_average_weights(knot_position, self.num_knots) @ power
        self.log_power = (power + 1e-7 * power.max() + 1e-20).log()
        power, _ = self._evaluate_spectrum(len(spectrum))
        whitened = spectrum * power.rsqrt()[:, None, None]
        self._fit_bands(
            whitened, _compute_average_weights(band_position, self.num_bands)
        )

    def _evaluate_spectrum(self, count: int) -> tuple[Tensor, Tensor]:
        """Return ``power(ω)`` as ``[count]``, and ``hₖ(ω)`` as ``[bands, count]``."""
        knot_position, band_position = self._compute_positions(count)
        knot_weights = _compute_knot_weights(knot_position, self.num_knots)
        power = (self.log_power.float() @ knot_weights).exp()
        return power, _compute_knot_weights(band_position, self.num_bands)

    def _compute_positions(self, count: int) -> tuple[Tensor, Tensor]:
        """Map ``count`` frequencies from 0 to π to the scales of knots and of bands."""
        angle = torch.linspace(0, math.pi, count).to(self.mean.device, torch.float32)
        frequency = (angle / 2).sin().square()
        return warp_frequency(frequency, 2.5e-5), warp_frequency(frequency, 2.5e-3)

    def _fit_bands(self, spectrum: Tensor, weights: Tensor) -> None:
        """Estimate each Pₖ. Each row of ``weights`` averages over the frequencies."""
        raise NotImplementedError

    def _build_spectral_precision(self, count: int) -> Operator:
        """Return the product with Q(ω), on ``[count frequencies, batch, sensors]``."""
        raise NotImplementedError

    def _correlate_noise(self, noise: Tensor) -> Tensor:
        """Give the spectrum of white noise the covariance of the field."""
        raise NotImplementedError


class LearnedField(GaussianField):
    """Each band has a dense precision. Its imaginary part holds the sensors' delays."""

    def __init__(self) -> None:
        super().__init__()
        # Each band's Cholesky factor, as real numbers: Module.to drops complex parts.
        self.root: Tensor = Buffer(torch.empty(0))
        self.inverse_root: Tensor = Buffer(torch.empty(0))

    def _fit_bands(self, spectrum: Tensor, weights: Tensor) -> None:
        covariances = []
        for weight in weights:
            rows = _find_support(weight)
            samples = spectrum[rows, 0] * weight[rows, None].sqrt()
            covariances.append(_estimate_covariance(samples))
        root = torch.linalg.cholesky(torch.stack(covariances))
        self.root = torch.view_as_real(root.cfloat()).to(spectrum.device)
        # With two threads, a batched LU factorization can return invalid pivots.
        inverse_root = torch.stack([matrix.inverse() for matrix in root])
        inverse_root = inverse_root.to(torch.complex64)
        self.inverse_root = torch.view_as_real(inverse_root).to(self.root)

    def _build_spectral_precision(self, count: int) -> Operator:
        power, weights = self._evaluate_spectrum(count)
        roots = torch.view_as_complex(self.inverse_root.float())
        gains = (weights / power)[..., None, None].to(roots)
        bands = list(zip(map(_find_support, weights), roots.mH @ roots, strict=True))

        def multiply(spectrum: Tensor) -> Tensor:
            product = torch.zeros_like(spectrum)
            for (rows, precision), gain in zip(bands, gains, strict=True):
                product[rows].addcmul_(spectrum[rows] @ precision, gain[rows])
            return product

        return multiply

    def _correlate_noise(self, noise: Tensor) -> Tensor:
        # Each frequency uses its nearest band, which approximates the inverse of Q(ω).
        power, weights = self._evaluate_spectrum(len(noise))
        sizes = weights.argmax(0).cpu().bincount(minlength=self.num_bands)
        roots = torch.view_as_complex(self.root.float())
        parts = map(torch.matmul, noise.split(sizes.tolist()), roots.mH, strict=True)
        return torch.cat(list(parts)) * power.sqrt()[:, None, None]


class GraphField(GaussianField):
    """Each band's precision is a filter on a graph. Channels are independent."""

    num_graph_knots = 10

    def __init__(self, basis: FourierBasis) -> None:
        super().__init__()
        self.basis = basis
        self.variance: Tensor = Buffer(torch.empty(0))  # [bands, nodes, channels]

    def _fit_bands(self, spectrum: Tensor, weights: Tensor) -> None:
        coefficients = self.basis.analyze(self._split_parts(spectrum))
        power = coefficients.square().sum(2).mean(1)
        variance = torch.tensordot(weights, power, dims=1) + _MIN_VARIANCE
        # Shrink toward a smooth function of the graph's frequency.
        frequency = self.basis.frequency.float()
        position = warp_frequency(frequency / frequency.max().clamp(min=1e-30), 1e-3)
        knots = _compute_knot_weights(position, self.num_graph_knots) + 1e-12
        at_knots = knots @ variance / knots.sum(1, keepdim=True)
        smooth_variance = (knots.t() @ at_knots.log()).exp()
        sample_count = weights.square().sum(1).reciprocal()[:, None, None]
        self.variance = variance.lerp(smooth_variance, 20 / (20 + sample_count))

    def _build_spectral_precision(self, count: int) -> Operator:
        return functools.partial(self._filter_nodes, gain=self._compute_gain(count))

    def _correlate_noise(self, noise: Tensor) -> Tensor:
        return self._filter_nodes(noise, self._compute_gain(len(noise)).rsqrt())

    def _compute_gain(self, count: int) -> Tensor:
        """Return the eigenvalues of Q(ω), as ``[count, 1, 1, nodes, channels]``."""
        power, weights = self._evaluate_spectrum(count)
        precision = self.variance.float().reciprocal()
        return torch.tensordot((weights / power).t(), precision, dims=1)[:, None, None]

    def _filter_nodes(self, x: Tensor, gain: Tensor) -> Tensor:
        parts = self.basis.synthesize(self.basis.analyze(self._split_parts(x)) * gain)
        return torch.complex(*parts.flatten(3).unbind(2))

    def _split_parts(self, x: Tensor) -> Tensor:
        """Return ``[frequencies, batch, real and imaginary part, nodes, channels]``."""
        parts = torch.stack([x.real, x.imag], dim=2)
        return parts.unflatten(3, (self.basis.num_nodes, -1))


def _estimate_covariance(samples: Tensor) -> Tensor:
    """Return a shrunk estimate of ``samplesᴴ samples``, in complex128 on the CPU.

    Each half of the samples gives eigenvectors, and the other half their variances
    (Lam, 2016). That removes correlations that are only noise.
    """
    halves = torch.stack([half.mH @ half for half in (samples[::2], samples[1::2])])
    halves = halves.cpu().to(torch.complex128)
    variance = halves.sum(0).diagonal().real
    scale = (variance + _MIN_VARIANCE).sqrt()
    halves /= scale * scale[:, None]
    eigenvalues, vectors = torch.linalg.eigh(halves)
    values = (vectors.conj() * (halves.flip(0) @ vectors)).real.sum(1)
    # The basis of a null space is arbitrary, so its vectors share one variance.
    is_null = eigenvalues < 1e-5 * eigenvalues[:, -1:]
    null_value = values.where(is_null, torch.nan).nanmean(1, keepdim=True)
    values = null_value.where(is_null, values)
    correlation = ((vectors * values[:, None]) @ vectors.mH).sum(0)
    correlation.diagonal().add_(_RIDGE)
    return correlation * (scale * scale[:, None])


def find_previous_readings(is_observed: Tensor) -> Tensor:
    """Return the latest observed step up to each step of dimension 0, or else -1."""
    steps = torch.arange(len(is_observed), device=is_observed.device)
    index = torch.where(is_observed.movedim(0, -1), steps, -1).contiguous()
    return index.cummax(-1).values.movedim(-1, 0)


def interpolate_linearly(x: Tensor, is_observed: Tensor) -> Tensor:
    """Interpolate on the cycle of dimension 0. A sensor without readings becomes 0."""
    size = len(x)
    start = find_previous_readings(is_observed)
    end = size - 1 - find_previous_readings(is_observed.flip(0)).flip(0)
    start = start.where(start >= 0, start[-1] - size)
    end = end.where(end < size, end[0] + size)
    steps = torch.arange(size, device=x.device)[:, None, None]
    fraction = (steps - start) / (end - start).clamp(min=1)
    x = x.where(is_observed, 0)
    return x.gather(0, start % size).lerp(x.gather(0, end % size), fraction.to(x))


def warp_frequency(frequency: Tensor, offset: float) -> Tensor:
    """Map [0, 1] to itself, logarithmically above ``offset``."""
    return (frequency / offset).log1p() / math.log1p(1 / offset)


def _compute_knot_weights(position: Tensor, count: int, minimum: float = 0) -> Tensor:
    """Return ``[count, positions]``, to interpolate between even knots on [0, 1]."""
    knots = torch.linspace(0, 1, count).to(position).clamp(min=minimum)
    distance = (position.clamp(min=minimum) - knots[:, None]).abs()
    return (1 - distance * (count - 1)).clamp(min=0)


def _compute_average_weights(position: Tensor, count: int) -> Tensor:
    """Return weights that average the frequencies around each knot.

    Frequency 0 is left out, since the mean was removed. The knots that a short signal
    does not resolve use its lowest frequencies.
    """
    weights = _compute_knot_weights(position, count, minimum=float(position[2]))
    weights[:, 0] = 0
    return weights / weights.sum(1, keepdim=True)


def _find_support(weight: Tensor) -> slice:
    index = weight.nonzero()
    return slice(int(index[0]), int(index[-1]) + 1)
