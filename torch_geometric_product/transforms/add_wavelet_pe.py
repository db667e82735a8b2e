"""The transform that adds the smoothest wavelets as a positional encoding."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from torch_geometric_product._graph_io import Edges, WeightKey
from torch_geometric_product._validation import validate_integer
from torch_geometric_product.transforms._batch import add_graph_attributes
from torch_geometric_product.wavelets import WaveletBasis, storage
from torch_geometric_product.wavelets.fit import WaveletConfig, validate_node_count
from torch_geometric_product.wavelets.laplacian import symmetrize_edges
from torch_geometric_product.wavelets.multiresolution.coarsening import MAX_CORE_SIZE
from torch_geometric_product.wavelets.stages import (
    build_factor_basis,
    validate_entry_count,
)


class AddWaveletPE(BaseTransform):
    """Adds the ``k`` mother wavelets of lowest frequency as a positional encoding.

    They approximate the eigenvectors that PyG's ``AddLaplacianEigenvectorPE`` adds, and
    take time linear in the size of the graph. The columns have unit norm, increasing
    frequency and arbitrary signs. A graph with fewer than ``k`` mothers gets columns of
    zeros. The transform fits its own basis, and does not store it.

    Args:
        k: The number of columns.
        attr_name: The attribute that receives the encoding. ``None`` concatenates it
            to ``x``.
        normalization: As in :class:`MMFWavelets`.
        entries_per_node: As in :class:`MMFWavelets`. The smoothest wavelets need few
            entries, so the default is 24, or 16 above 10,000 nodes. Up to 512 nodes it
            is the number of nodes, which is faster and gives the exact eigenvectors.
        weight: As in :class:`MMFWavelets`.
        seed: The seed of the fit.
        progress: Whether to show a progress bar for a fit that takes over a second.

    Example:
        >>> data = Data(edge_index=torch.tensor([[0, 1, 2], [1, 2, 3]]), num_nodes=4)
        >>> AddWaveletPE(5)(data).wavelet_pe.norm(dim=0).round().tolist()
        [1.0, 1.0, 1.0, 0.0, 0.0]
    """

    def __init__(
        self,
        k: int,
        attr_name: str | None = "wavelet_pe",
        *,
        normalization: str | None = "sym",
        entries_per_node: int | None = None,
        weight: WeightKey = None,
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        self.k = validate_integer(k, "k", 1)
        if attr_name is not None and not (isinstance(attr_name, str) and attr_name):
            raise ValueError(
                f"attr_name must be a nonempty string or None, but is {attr_name!r:.60}"
            )
        self.attr_name = attr_name
        self.weight = weight
        options = {"seed": seed} if progress else {"seed": seed, "progress": False}
        self._config = WaveletConfig(
            None, normalization, entries_per_node, torch.float32, options
        )

    @torch.inference_mode(False)
    def forward(self, data: Data) -> Data:
        def compute_attributes(edges: Edges, nodes: slice) -> dict[str, Tensor]:
            encoding = self._compute_encoding(edges).to(edges.edge_index.device)
            if self.attr_name is None and data.x is not None:
                x = data.x[nodes, None] if data.x.dim() == 1 else data.x[nodes]
                dtype = x.dtype if x.is_floating_point() else encoding.dtype
                encoding = torch.cat([x.to(dtype), encoding.to(dtype)], dim=-1)
            return {self.attr_name or "x": encoding}

        edges = storage.read_edges(data, self.weight)
        if self.attr_name is None and data.x is not None:
            _validate_features(data.x, edges.num_nodes)
        return add_graph_attributes(data, edges, compute_attributes)

    def _compute_encoding(self, edges: Edges) -> Tensor:
        validate_node_count(edges.num_nodes)
        validate_entry_count(edges.num_nodes * self.k)
        config = copy.copy(self._config)
        if config.entries_per_node is None:
            config.entries_per_node = _choose_entries_per_node(edges.num_nodes)
        stored = config.fit_basis(symmetrize_edges(edges))
        order = stored.frequency.argsort(kind="stable")
        index = order[stored.level[order] < stored.level.max(initial=0)][: self.k]
        basis = WaveletBasis([build_factor_basis(stored)])
        return F.pad(basis.wavelets(index), (0, self.k - len(index)))

    def __repr__(self) -> str:
        # PyG detects a changed pre_transform only by its repr.
        config = self._config
        return (
            f"{type(self).__name__}({self.k}, attr_name={self.attr_name!r}, "
            f"normalization={config.normalization!r}, "
            f"entries_per_node={config.entries_per_node}, weight={self.weight!r}, "
            f"seed={config.options['seed']})"
        )


def _choose_entries_per_node(num_nodes: int) -> int:
    if num_nodes <= MAX_CORE_SIZE:  # the whole graph is then the diagonalized core
        return num_nodes
    return 24 if num_nodes <= 10_000 else 16


def _validate_features(x: object, num_nodes: int) -> None:
    actual = type(x).__name__
    if isinstance(x, Tensor):
        is_real_and_dense = x.layout == torch.strided and not x.is_complex()
        if is_real_and_dense and x.dim() in (1, 2) and len(x) == num_nodes:
            return
        actual = f"{x.dtype} {x.layout} with shape {list(x.shape)}"
    raise ValueError(
        f"attr_name=None extends data.x, which must be dense and real, with shape "
        f"[{num_nodes}, channels], but is {actual}; pass an attr_name"
    )
