"""The eigenvectors of a product's Laplacian, applied one factor at a time."""

from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._compat import is_func_transform_active
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._spectral_basis import (
    SpectralBasis,
    evaluate_response,
    validate_entry_count,
)
from torch_geometric_product._validation import (
    to_tensor,
    validate_choice,
    validate_integer,
)
from torch_geometric_product.fourier.axes import (
    DenseAxis,
    FourierAxis,
    build_axis,
    read_factor,
)
from torch_geometric_product.fourier.interpolation import SolveSystem, SystemConfig
from torch_geometric_product.product import NearProductGraph, ProductGraph
from torch_geometric_product.product.node_order import validate_signal


class FourierBasis(Serializable, SpectralBasis[FourierAxis]):
    r"""The eigenvectors :math:`W` of a product's Laplacian, which give exact filters.

    Create a basis with :meth:`from_product`. Coefficients have the shape of signals:
    ``[..., N, C]`` or ``[..., n₁, …, nₚ, C]``. A vector ``[N]`` is one channel.

    The basis is a module without parameters. A model that holds it saves it in its
    state dict, and moves it with ``to``, which works in place.

    Example:
        >>> basis = FourierBasis.from_product(ProductGraph.grid(8, 6))
        >>> x = torch.randn(8, 6, 3)
        >>> torch.allclose(basis.synthesize(basis.analyze(x)), x, atol=1e-5)
        True
    """

    @classmethod
    @torch.compiler.disable
    @torch.inference_mode(False)
    def from_product(
        cls,
        graph: ProductGraph,
        normalization: str | None = "sym",
        *,
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        r"""Diagonalize each factor's Laplacian. That of the product is their sum.

        A path or a cycle with equal weights may have any length. Any other factor has
        at most 8,192 nodes.

        Args:
            graph: The product. Its factors are symmetrized, so a filter along a
                directed path is not causal.
            normalization: ``"sym"`` for :math:`D^{-1/2} (D - A) D^{-1/2}`, or ``None``
                for :math:`D - A`.
            dtype: ``torch.float32`` or ``torch.float64``.
        """
        validate_choice(normalization, "normalization", ("sym", None))
        validate_choice(dtype, "dtype", (torch.float32, torch.float64))
        _validate_product(graph)
        factors = [read_factor(factor.edges()) for factor in graph.factors]
        axes = [build_axis(factor, normalization == "sym") for factor in factors]
        if any(axis.frequency.max() > torch.finfo(dtype).max for axis in axes):
            raise ValueError(
                f"the frequencies of graph overflow {dtype}; scale its weights down"
            )
        return cls(axes, graph.node_order).to(graph[0].device, dtype)

    @property
    def factor_frequencies(self) -> tuple[Tensor, ...]:
        """For each factor, the ``[N]`` terms that it contributes to ``frequency``."""
        validate_entry_count(self.num_nodes)
        grids = torch.meshgrid([axis.frequency for axis in self.axes], indexing="ij")
        frequencies = torch.stack(grids).flatten(1)
        if self._order.position is not None:
            frequencies = frequencies[:, self._order.position]
        return frequencies.unbind()

    def filter(
        self, x: Tensor, response: Callable[..., Tensor], *, per_factor: bool = False
    ) -> Tensor:
        r"""Return :math:`g(L) x`, or :math:`g(L_1, \dots, L_p) x` with ``per_factor``.

        Args:
            x: The signal.
            response: :math:`g`, which maps ``frequency`` to gains of shape ``[N]``, or
                ``[N, C]`` for one filter a channel. It may have parameters.
            per_factor: Whether ``response`` takes ``*factor_frequencies`` instead.

        Example:
            >>> basis = FourierBasis.from_product(ProductGraph.grid(2, 3), None)
            >>> x = torch.arange(6.0)
            >>> basis.filter(x, lambda rows, columns: columns == 0, per_factor=True)
            tensor([1.0000, 1.0000, 1.0000, 4.0000, 4.0000, 4.0000])
        """
        if isinstance(x, Tensor) and x.dim() == 1:
            return self.filter(x[:, None], response, per_factor=per_factor)[:, 0]
        x = validate_signal(x)
        frequencies = self.factor_frequencies if per_factor else [self.frequency]
        gain = evaluate_response(response, frequencies, x.size(-1))
        return self._scale_coefficients(x, gain)

    @torch.compiler.disable
    def interpolate(
        self,
        y: Tensor,
        mask: ArrayLike,
        response: Callable[..., Tensor],
        *,
        rtol: float = 1e-5,
        max_iterations: int = 10_000,
    ) -> Tensor:
        r"""Return the x that minimizes :math:`\|m \odot (x - y)\|^2 + x^\top P x`.

        Each sample and each channel is a separate problem. The result is differentiable
        in ``y``, in a floating-point ``mask`` and in the parameters of ``response``.

        Args:
            y: The signal. Where ``mask`` is 0, it is ignored and may be NaN.
            mask: :math:`m`, as booleans or weights. It has the shape of ``y``, in which
                any size may be 1, and the channels may be left out.
            response: Maps ``*factor_frequencies`` to the eigenvalues of :math:`P`, of
                shape ``[N]`` or ``[N, C]``. They must not be negative. For the
                summed ``frequency``, pass ``lambda *f: sum(f)``.
            rtol: The tolerance on the estimated relative error.
            max_iterations: The number of iterations of conjugate gradients after which
                ``RuntimeError`` is raised.

        Example:
            >>> basis = FourierBasis.from_product(ProductGraph.grid(4), None)
            >>> y = torch.tensor([1, torch.nan, torch.nan, 4])
            >>> basis.interpolate(y, ~y.isnan(), lambda f: 1e-6 * f)
            tensor([1.0000, 2.0000, 3.0000, 4.0000])
        """
        if not isinstance(rtol, Real) or not 1e-15 <= float(rtol) < 1:
            raise ValueError(f"rtol must be from 1e-15 to below 1, but is {rtol!r}")
        config = SystemConfig(
            analyze=self._analyze_grid,
            synthesize=self._synthesize_grid,
            rtol=float(rtol),
            max_iterations=validate_integer(max_iterations, "max_iterations", 1),
        )
        is_vector = isinstance(y, Tensor) and y.dim() == 1
        signal = validate_signal(y[:, None] if is_vector else y, "y")
        order = self.get_node_order(signal)
        values = signal.to(ops.get_accumulator_dtype(signal.dtype))
        weight = _validate_mask(mask, signal).to(values).square()
        rhs = order.to_canonical(weight * values.where(weight != 0, 0))
        precision = evaluate_response(response, self.factor_frequencies, rhs.size(-1))
        precision = order.to_canonical(precision.to(rhs)).expand_as(rhs)
        if rhs.numel() == 0:
            return y.clone()
        if not is_func_transform_active():
            _validate_system(rhs, precision)
        x = SolveSystem.apply(rhs, order.to_canonical(weight), precision, config)
        return order.from_canonical(x, signal).reshape(y.shape).to(y.dtype)

    # Eigenvectors differ between machines, so the state dict holds them.

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        for i, axis in enumerate(self.axes):
            if isinstance(axis, DenseAxis):
                state[f"{prefix}frequency_{i}"] = axis.frequency
                state[f"{prefix}vectors_{i}"] = axis.vectors

    @torch.inference_mode(False)
    def _load_from_state_dict(
        self,
        state: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *arguments: Any,
    ) -> None:
        axes = list(self.axes)
        for i, axis in enumerate(axes):
            if not isinstance(axis, DenseAxis):
                continue
            keys = f"{prefix}frequency_{i}", f"{prefix}vectors_{i}"
            missing_keys += [key for key in keys if key not in state]
            tensors = [state.pop(key) for key in keys if key in state]  # of a copy
            if len(tensors) == len(keys):
                axes[i] = _read_stored_axis(tensors[0], tensors[1], axis)
        self.axes = tuple(axes)
        super()._load_from_state_dict(
            state, prefix, metadata, strict, missing_keys, *arguments
        )


def _read_stored_axis(frequency: Tensor, vectors: Tensor, axis: DenseAxis) -> DenseAxis:
    """Return the stored eigenpairs, or ``axis`` if they give another operator."""
    if (frequency.shape, vectors.shape) != (axis.frequency.shape, axis.vectors.shape):
        return axis
    stored = DenseAxis.from_eigenpairs(
        frequency.to(axis.frequency, copy=True), vectors.to(axis.vectors, copy=True)
    )
    # Both use one divisor, so that a graph with scaled weights differs.
    max_frequency = axis.frequency.max().clamp(min=1e-30)
    actual = _filter_probe(stored, max_frequency)
    expected = _filter_probe(axis, max_frequency)
    if torch.allclose(actual, expected, rtol=0, atol=1e-4):
        return stored
    return axis


def _filter_probe(axis: DenseAxis, max_frequency: Tensor) -> Tensor:
    """Apply ``W (1 + frequency / max_frequency) Wᵀ`` to a fixed random signal."""
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(len(axis.vectors), 4, generator=generator, device="cpu")
    coefficients = axis.transform(probe.to(axis.vectors), 0, transpose=True)
    gain = 1 + axis.frequency[:, None] / max_frequency
    return axis.transform(gain * coefficients, 0, transpose=False)


def _validate_product(graph: ProductGraph) -> None:
    if not isinstance(graph, ProductGraph) or not graph.shape or 0 in graph.shape:
        raise TypeError(
            "graph must be a ProductGraph with a factor and a node, but is "
            f"{graph!r:.60}; for any other graph, pass ProductGraph(graph)"
        )
    if isinstance(graph, NearProductGraph):
        raise ValueError(
            "FourierBasis needs an exact product, but graph is a subgraph or an "
            "approximation; pass ProductGraph(graph), which makes it one factor"
        )
    graph._validate_fixed_shape("FourierBasis.from_product")
    for i, factor in enumerate(graph.factors):
        if factor.learnable:
            raise ValueError(
                f"factor {i} of graph is learnable, so its eigenvectors would become "
                "stale; create the factor from weight.detach()"
            )


def _validate_mask(value: ArrayLike, y: Tensor) -> Tensor:
    """Return the mask, expanded to the shape of ``y``."""
    mask = to_tensor(value, "mask")
    shape = (*mask.shape, 1)[: y.dim()]
    is_expandable = mask.dim() in (y.dim() - 1, y.dim()) and all(
        size in (1, expected) for size, expected in zip(shape, y.shape, strict=True)
    )
    if not is_expandable or mask.is_complex() or mask.layout != torch.strided:
        raise ValueError(
            f"mask must be real and dense, with the shape {list(y.shape)} of y or "
            f"{list(y.shape[:-1])}, but is {mask.dtype} {list(mask.shape)}"
        )
    return mask.reshape(shape).expand_as(y)


def _validate_system(rhs: Tensor, precision: Tensor) -> None:
    if not rhs.detach().abs().max().isfinite():
        raise ValueError(
            "y and mask must be finite wherever mask is not 0, but hold NaN or "
            "infinity; pass mask=y.isfinite()"
        )
    low, high = precision[0].detach().aminmax()
    if not (low >= 0 and high.isfinite()):
        raise ValueError(
            "response must return finite values of at least 0, but returned values "
            f"from {float(low):g} to {float(high):g}"
        )
