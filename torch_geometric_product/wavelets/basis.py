"""An orthogonal wavelet basis, applied stage by stage without building its matrix."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch_geometric.data import Data

from torch_geometric_product import ops
from torch_geometric_product._spectral_basis import SpectralBasis, evaluate_response
from torch_geometric_product._validation import (
    to_tensor,
    validate_indices,
    validate_integer,
)
from torch_geometric_product.product import NearProductGraph, ProductGraph
from torch_geometric_product.product.node_order import NodeOrder
from torch_geometric_product.wavelets import storage
from torch_geometric_product.wavelets.fit import (
    WaveletConfig,
    build_identity,
    validate_node_count,
)
from torch_geometric_product.wavelets.laplacian import UndirectedGraph, symmetrize_edges
from torch_geometric_product.wavelets.stages import (
    FactorBasis,
    build_factor_basis,
    build_kronecker_product,
    validate_entry_count,
)


class WaveletAxis(FactorBasis):
    def transform(self, x: Tensor, dim: int, transpose: bool) -> Tensor:
        return ops.block_matmul(self.blocks, x, dim, transpose)


class WaveletBasis(SpectralBasis[WaveletAxis]):
    r"""The orthogonal matrix :math:`W` whose columns are a graph's MMF wavelets.

    Create a basis with :meth:`from_data` or :meth:`from_product`. There is one wavelet
    for each node, and coefficients have the shape of signals: ``[..., N, C]``, or on a
    product also ``[..., n₁, …, nₚ, C]``. A vector ``[N]`` is one channel.

    The basis is a module without parameters. A model that holds it saves it in its
    state dict, and moves it with ``to``, which works in place.

    Example:
        >>> basis = WaveletBasis.from_product(ProductGraph.grid(8, 6))
        >>> x = torch.randn(8, 6, 3)
        >>> torch.allclose(basis.synthesize(basis.analyze(x)), x, atol=1e-5)
        True
    """

    _version = 2  # of the state dict; version 1 holds no basis

    def __init__(
        self, axes: Sequence[FactorBasis], order: NodeOrder | None = None
    ) -> None:
        super().__init__([WaveletAxis(*axis) for axis in axes], order)
        self._refit_axes: Callable[[], list[FactorBasis]] | None = None

    @classmethod
    @torch.compiler.disable
    @torch.inference_mode(False)
    def from_data(cls, data: Data) -> Self:
        """Read the basis that ``MMFWavelets`` stored on a ``Data`` or a ``Batch``.

        The basis is validated against the edges on the CPU, and returned on the device
        of ``data``. A missing, stale or corrupted basis raises ``ValueError``.
        """
        basis, device = cls([storage.read_attributes(data)]), data.wavelet_weight.device
        return basis if device.type == "cpu" else basis.to(device)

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
        config = WaveletConfig(matrix, normalization, entries_per_node, dtype, options)
        _validate_product(graph)
        factors = [symmetrize_edges(factor.edges()) for factor in graph.factors]
        basis = cls(_fit_axes(config, factors), graph.node_order)
        if (config.matrix, normalization, entries_per_node) == (None, "sym", None):
            previous_default = WaveletConfig("diffusion", "sym", None, dtype, options)
            basis._refit_axes = functools.partial(_fit_axes, previous_default, factors)
        return basis.to(graph[0].edge_index.device)

    @classmethod
    @torch.inference_mode(False)
    def identity(cls, num_nodes: int) -> Self:
        """Return single nodes, all at frequency 0: a control that ignores the edges."""
        size = validate_integer(num_nodes, "num_nodes")
        validate_node_count(size)
        return cls([build_factor_basis(build_identity(size, np.dtype(np.float32)))])

    @property
    def num_levels(self) -> int:
        """The number of levels of mother wavelets; in a batch, the maximum."""
        return max(
            int(a.max_level.max()) - 1 if len(a.max_level) else 0 for a in self.axes
        )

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

    def filter(self, x: Tensor, response: Callable[[Tensor], Tensor]) -> Tensor:
        r"""Return :math:`W g(\lambda) W^\top x`, which approximates :math:`g(L) x`.

        Args:
            x: The signal.
            response: :math:`g`, which maps ``frequency`` to gains of shape ``[N]``, or
                ``[N, C]`` for one filter a channel. It may have parameters.

        Example:
            >>> path = ProductGraph.grid(9)
            >>> basis = WaveletBasis.from_product(path, normalization=None)
            >>> basis.filter(torch.arange(9.0), lambda f: 1 / (1 + 1e6 * f)).round()
            tensor([4., 4., 4., 4., 4., 4., 4., 4., 4.])
        """
        channels = x.size(-1) if isinstance(x, Tensor) and x.dim() > 1 else 1
        gain = evaluate_response(response, [self.frequency], channels)
        return self._scale_coefficients(x, gain)

    def wavelets(self, index: ArrayLike) -> Tensor:
        """Return the columns ``W[:, index]`` as ``[N, m]``, for indices or a mask."""
        index, size = to_tensor(index, "index"), self.num_nodes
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
        mask = ~self.is_father if level is None else self._select_mothers(level)
        return self.wavelets(mask)

    def father_wavelets(self) -> Tensor:
        """Return the father wavelets as dense columns."""
        return self.wavelets(self.is_father)

    def matrix(self) -> Tensor:
        """Build W as a sparse COO tensor, which is far larger than the stored basis."""
        matrix = build_kronecker_product(self.axes)
        if self._order.position is not None:
            order = self._order.position.cpu().numpy()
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

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        for i, axis in enumerate(self.axes):
            for name, tensor in storage.build_state(axis).items():
                destination[f"{prefix}{name}_{i}"] = tensor

    @torch.inference_mode(False)
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *arguments: Any,
    ) -> None:
        keys = [
            {name: f"{prefix}{name}_{i}" for name in storage.STATE_NAMES}
            for i in range(len(self.axes))
        ]
        missing = [k for axis in keys for k in axis.values() if k not in state_dict]
        is_absent = len(missing) == len(keys) * len(storage.STATE_NAMES)
        axes: Sequence[FactorBasis] = self.axes
        if not missing:
            states = ({n: state_dict[k] for n, k in axis.items()} for axis in keys)
            axes = tuple(map(storage.read_state, states, self.shape, strict=True))
        elif not is_absent or local_metadata.get("version", 1) > 1:
            missing_keys += missing
        elif self._refit_axes is not None:
            warnings.warn(
                "the state dict holds no wavelet basis, as in release 0.1.0, so the "
                "basis is refitted with that release's default, matrix='diffusion'",
                stacklevel=2,
            )
            axes = tuple(self._refit_axes())
        like = self.axes[0].frequency
        axes = [axis.convert_tensors(lambda t: t.to(like)) for axis in axes]
        self.axes = tuple(WaveletAxis(*axis) for axis in axes)
        known = {key for axis in keys for key in axis.values()}
        others = {k: v for k, v in state_dict.items() if k not in known}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, *arguments
        )


def _fit_axes(
    config: WaveletConfig, factors: list[UndirectedGraph]
) -> list[FactorBasis]:
    return [build_factor_basis(config.fit_basis(factor)) for factor in factors]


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
