"""An orthogonal wavelet basis, applied stage by stage without building its matrix."""

import functools
import warnings
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch_geometric.data import Data

from torch_geometric_product._compat import suspend_tracing, to_array
from torch_geometric_product._migrations.wavelets import (
    _fit_axes,  # noqa: F401 (pickles)
    migrate_basis,
    refit_missing_basis,
)
from torch_geometric_product._serialization import Serializable, State
from torch_geometric_product._spectral_basis import (
    SpectralBasis,
    evaluate_response,
    validate_entry_count,
)
from torch_geometric_product._validation import (
    to_tensor,
    validate_indices,
    validate_integer,
)
from torch_geometric_product.product import NearProductGraph, ProductGraph
from torch_geometric_product.product.node_order import NodeOrder
from torch_geometric_product.wavelets import checkpoint, storage
from torch_geometric_product.wavelets.axis import WaveletAxis
from torch_geometric_product.wavelets.filter import SpectralFilter
from torch_geometric_product.wavelets.fit import (
    WaveletConfig,
    build_identity,
    validate_node_count,
)
from torch_geometric_product.wavelets.laplacian import UndirectedGraph, symmetrize_edges
from torch_geometric_product.wavelets.stages import build_kronecker_product


class WaveletBasis(Serializable, SpectralBasis[WaveletAxis]):
    r"""The orthogonal matrix :math:`W` whose columns are a graph's MMF wavelets.

    Create a basis with :meth:`from_data` or :meth:`from_product`. There is one wavelet
    for each node, and coefficients have the shape of signals: ``[..., N, C]``, or on a
    product also ``[..., n₁, …, nₚ, C]``. A vector ``[N]`` is one channel.

    The basis is a module without parameters. A model that holds it saves it in its
    state dict, and moves it with ``to``, which works in place. A state dict of another
    graph leaves the basis unchanged.

    Example:
        >>> basis = WaveletBasis.from_product(ProductGraph.grid(8, 6))
        >>> x = torch.randn(8, 6, 3)
        >>> torch.allclose(basis.synthesize(basis.analyze(x)), x, atol=1e-5)
        True
    """

    _version = 2  # of the state dict; version 1 holds no basis
    _derived_names = "_order", "_order_checksum", "_filter"
    _migrate_state = staticmethod(migrate_basis)
    _filter: SpectralFilter | None  # built by the first call of filter

    def __init__(
        self,
        axes: Sequence[WaveletAxis],
        order: NodeOrder | None = None,
        fit_arguments: State | None = None,
    ) -> None:
        super().__init__(axes, order)
        self.fit_arguments = fit_arguments

    @classmethod
    @torch.compiler.disable
    @torch.inference_mode(False)
    def from_data(cls, data: Data) -> Self:
        """Read the basis that ``MMFWavelets`` stored on a ``Data`` or a ``Batch``.

        The basis is validated against the edges on the CPU, and returned on the device
        of ``data``. A missing, stale or corrupted basis raises ``ValueError``.
        """
        basis = cls([storage.read_attributes(data)])
        if data.wavelet_weight.is_cpu:
            return basis
        return basis.to(data.wavelet_weight.device)

    @classmethod
    @torch.inference_mode(False)
    def from_product(
        cls,
        graph: ProductGraph,
        matrix: str | None = None,
        *,
        normalization: str | None = "sym",
        entries_per_node: int | None = None,
        dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> Self:
        r"""Fit the separable basis :math:`W_1 \otimes \dots \otimes W_p` of a product.

        Args:
            graph: The product. Its factors are symmetrized, so a filter along a
                directed path is not causal.
            matrix: As in ``MMFWavelets``, like all the other arguments. They apply to
                each factor.
        """
        arguments = {
            "matrix": matrix,
            "normalization": normalization,
            "entries_per_node": entries_per_node,
            "dtype": dtype,
            "options": options,
        }
        _validate_product(graph)
        factors = [symmetrize_edges(factor.edges()) for factor in graph.factors]
        basis = cls(_fit_graphs(factors, arguments), graph.node_order, arguments)
        return basis.to(graph[0].device)

    @classmethod
    @torch.inference_mode(False)
    def identity(cls, num_nodes: int) -> Self:
        """Return single nodes, all at frequency 0: a control that ignores the edges."""
        size = validate_integer(num_nodes, "num_nodes")
        validate_node_count(size)
        graph = UndirectedGraph(np.empty((0, 2), np.int64), np.empty(0), size)
        wavelets = build_identity(size, np.dtype(np.float32))
        return cls([storage.build_axis(wavelets, graph)])

    @property
    def num_levels(self) -> int:
        """The number of levels of mother wavelets; in a batch, the maximum."""
        levels = [int(axis.level.max()) for axis in self.axes if len(axis.level)]
        return max(levels, default=1) - 1

    @property
    def level(self) -> Tensor:
        """Each wavelet's level, from 1 for the finest. A graph's fathers come last.

        On a product, a wavelet has the level of its finest mother.
        """
        if len(self.axes) == 1:
            return self._combine_factors(torch.minimum, [self.axes[0].level])
        max_level = torch.stack([axis.max_level[0] for axis in self.axes]).max()
        levels = (
            torch.where(a.level == a.max_level, max_level, a.level) for a in self.axes
        )
        return self._combine_factors(torch.minimum, levels)

    @property
    def is_father(self) -> Tensor:
        """Whether each wavelet is a father wavelet, which every approximation keeps."""
        masks = (axis.level == axis.max_level for axis in self.axes)
        return self._combine_factors(torch.logical_and, masks)

    def approximation(self, x: Tensor, level: int) -> Tensor:
        """Return ``x`` without its details up to ``level``. Level 0 keeps all."""
        level = validate_integer(level, "level", 0, 2**31)
        return self._scale_coefficients(x, self.is_father | (self.level > level))

    def detail(self, x: Tensor, level: int) -> Tensor:
        """Return the approximation at ``level - 1`` minus that at ``level``."""
        return self._scale_coefficients(x, self._select_mothers(level))

    @torch.compiler.disable
    def filter(
        self, x: Tensor, response: Callable[[Tensor], Tensor], *, tolerance: float = 0.1
    ) -> Tensor:
        r"""Return :math:`g(L) x`, where L is the Laplacian of the fit.

        The result comes from a Chebyshev polynomial, or for a long-range filter from
        :math:`W g(\lambda) W^\top x`, if that is within ``tolerance``. The first call
        with each response measures that error, at about the cost of the polynomial.

        Args:
            x: The signal.
            response: :math:`g`, an elementwise function from M frequencies to gains of
                shape ``[M]``, or ``[M, C]`` for one filter a channel. It may have
                parameters.
            tolerance: The largest relative error for white noise. A polynomial has at
                most a twentieth of it.

        Example:
            >>> path = ProductGraph.grid(9)
            >>> basis = WaveletBasis.from_product(path, normalization=None)
            >>> basis.filter(torch.arange(9.0), lambda f: 1 / (1 + 1e3 * f)).round()
            tensor([4., 4., 4., 4., 4., 4., 4., 4., 4.])
        """
        if not isinstance(tolerance, Real) or not 1e-6 <= float(tolerance) <= 1:
            raise ValueError(f"tolerance must be from 1e-6 to 1, but is {tolerance!r}")
        if any(axis.graph is None for axis in self.axes):
            warnings.warn(
                "the basis was pickled without its edges, so filter only scales the "
                "coefficients, which is inexact for a short-range response; create the "
                "basis again with from_data or from_product",
                stacklevel=3,
            )
        elif self.num_nodes and not self.axes[0].frequency.is_meta:
            apply_filter = functools.partial(
                self._get_filter().apply,
                basis=self,
                response=response,
                tolerance=float(tolerance),
            )
            return self._apply_on_grid(x, apply_filter)
        channels = x.size(-1) if isinstance(x, Tensor) and x.dim() > 1 else 1
        gain = evaluate_response(response, [self.frequency], channels)
        return self._scale_coefficients(x, gain)

    def wavelets(self, index: ArrayLike) -> Tensor:
        """Return the columns ``W[:, index]`` as ``[N, m]``, for indices or a mask."""
        index = to_tensor(index, "index")
        size = self.num_nodes
        if index.dtype == torch.bool and index.shape == (size,):
            index = index.nonzero()
        index = validate_indices(index, "index").flatten()
        if ((index < 0) | (index >= size)).any():
            raise ValueError(f"index must hold wavelets from 0 to {size - 1:,}")
        validate_entry_count(size * len(index))
        units = self.axes[0].frequency.new_zeros(size, len(index))
        return self.synthesize(units.scatter_(0, index[None].to(units.device), 1))

    def mother_wavelets(self, level: int | None = None) -> Tensor:
        """Return the mother wavelets of one level, or of all, as dense columns."""
        if level is None:
            return self.wavelets(~self.is_father)
        return self.wavelets(self._select_mothers(level))

    def father_wavelets(self) -> Tensor:
        """Return the father wavelets as dense columns."""
        return self.wavelets(self.is_father)

    def matrix(self) -> Tensor:
        """Build W as a sparse COO tensor, which is far larger than the stored basis."""
        matrix = build_kronecker_product([axis.blocks for axis in self.axes])
        if self._order.position is not None:
            order = to_array(self._order.position.cpu())
            matrix = matrix[order][:, order]
        matrix.sort_indices()
        matrix = matrix.tocoo(copy=False)
        return torch.sparse_coo_tensor(
            torch.from_numpy(np.stack(matrix.coords, dtype=np.int64)),
            torch.from_numpy(matrix.data),
            matrix.shape,
            device=self.axes[0].level.device,
            is_coalesced=True,
            check_invariants=False,
        )

    def _select_mothers(self, level: int) -> Tensor:
        level = validate_integer(level, "level", 1, 2**31)
        return ~self.is_father & (self.level == level)

    def _get_filter(self) -> SpectralFilter:
        if self._filter is None:
            with suspend_tracing(), torch.inference_mode(False):
                self._filter = SpectralFilter(self)
        return self._filter

    def _set_axes(self, axes: Sequence[WaveletAxis], order: NodeOrder | None) -> None:
        super()._set_axes(axes, order)
        self._filter = None

    def _convert_constants(self, convert: Callable[[Tensor], Tensor]) -> None:
        frequency = self.axes[0].frequency
        super()._convert_constants(convert)
        if self.axes[0].frequency is not frequency:
            self._filter = None

    def _save_to_state_dict(self, state: State, prefix: str, keep_vars: bool) -> None:
        for i, axis in enumerate(self.axes):
            for name, tensor in checkpoint.build_state(axis).items():
                state[f"{prefix}{name}_{i}"] = tensor

    @torch.inference_mode(False)
    def _load_from_state_dict(
        self,
        state: State,
        prefix: str,
        metadata: State,
        strict: bool,
        missing_keys: list[str],
        *arguments: Any,
    ) -> None:
        keys = _list_state_keys(state, prefix, len(self.axes))
        missing = [key for axis in keys for key in axis.values() if key not in state]
        # state is a copy, and torch reports the keys that remain in it.
        stored = [{n: state.pop(k, None) for n, k in axis.items()} for axis in keys]
        is_absent = len(missing) == sum(map(len, keys))
        if is_absent and metadata.get("version", 1) == 1:
            self._refit_for_old_state()
        elif missing:
            missing_keys += missing
        elif len(stored) == len(self.axes):
            axes = map(checkpoint.load_state, self.axes, stored, strict=True)
            self._set_axes(list(axes), self._order)
        super()._load_from_state_dict(
            state, prefix, metadata, strict, missing_keys, *arguments
        )

    def _refit_for_old_state(self) -> None:
        graphs: list[Any] = [axis.graph for axis in self.axes]
        like = self.axes[0].frequency
        fit_axes = functools.partial(_fit_graphs, graphs)
        if axes := refit_missing_basis(self.fit_arguments, fit_axes):
            self._set_axes(axes, self._order)
            self.to(like)

    def __getstate__(self) -> State:
        axes = [checkpoint.pack_axis(axis) for axis in self.axes]
        return super().__getstate__() | {"axes": axes, "position": self._order.position}

    @torch.inference_mode(False)
    def _derive_attributes(self) -> None:
        """Replace the packed axes and the ``position`` of ``__getstate__``."""
        stored: Any = self.axes
        axes = [checkpoint.unpack_axis(state) for state in stored]
        order = None
        position: Any = self.position
        if position is not None:
            shape = tuple(len(axis.level) for axis in axes)
            order = NodeOrder(shape, position, position.argsort())
        del self.position
        self._set_axes(axes, order)

    def __deepcopy__(self, _: dict[int, object]) -> Self:
        """Share the axes, which are immutable."""
        copy = type(self)(self.axes, self._order, self.fit_arguments)
        return copy.train(self.training)


def _fit_graphs(graphs: list[UndirectedGraph], arguments: State) -> list[WaveletAxis]:
    config = WaveletConfig(**arguments)
    return [storage.build_axis(config.fit_basis(graph), graph) for graph in graphs]


def _list_state_keys(state: State, prefix: str, default: int) -> list[dict[str, str]]:
    """Return the keys of each stored axis, or of ``default`` axes if there is none."""
    count = sum(key.startswith(f"{prefix}wavelet_weight_") for key in state)
    return [
        {name: f"{prefix}{name}_{i}" for name in checkpoint.STATE_NAMES}
        for i in range(count or default)
    ]


def _validate_product(graph: ProductGraph) -> None:
    if not isinstance(graph, ProductGraph) or not graph.shape:
        raise TypeError(
            f"graph must be a ProductGraph with a factor, but is {graph!r:.60}; for a "
            "Data, use WaveletBasis.from_data(MMFWavelets()(data))"
        )
    if isinstance(graph, NearProductGraph):
        raise ValueError(
            "a separable basis needs an exact product, but graph is a subgraph or an "
            "approximation; use WaveletBasis.from_data(MMFWavelets()(graph.to_data()))"
        )
    graph._validate_fixed_shape("WaveletBasis.from_product")
    for i, factor in enumerate(graph.factors):
        validate_node_count(factor.num_nodes)
        if factor.learnable:
            raise ValueError(
                f"factor {i} is learnable, but wavelets are fitted once and would "
                "become stale; create the factor from weight.detach()"
            )
