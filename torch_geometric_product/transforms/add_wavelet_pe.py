"""The transform that adds the smoothest wavelets as a positional encoding."""

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from torch_geometric_product import ops
from torch_geometric_product._graph_io import Edges, WeightKey
from torch_geometric_product._migrations.mmf import migrate_add_wavelet_pe
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._spectral_basis import validate_entry_count
from torch_geometric_product._validation import validate_integer
from torch_geometric_product.transforms._batch import add_graph_attributes
from torch_geometric_product.wavelets import storage
from torch_geometric_product.wavelets.fit import WaveletConfig, validate_node_count
from torch_geometric_product.wavelets.laplacian import symmetrize_edges
from torch_geometric_product.wavelets.multiresolution.coarsening import MAX_CORE_SIZE


class AddWaveletPE(Serializable, BaseTransform):
    """Adds the ``k`` smoothest wavelets after the first as a positional encoding.

    They approximate the eigenvectors that PyG's ``AddLaplacianEigenvectorPE`` adds, and
    take time linear in the size of the graph. The columns have unit norm, increasing
    frequency and arbitrary signs. As in PyG, a graph with c components that have edges
    starts with c - 1 null vectors, and an isolated node has frequency 1 in the
    normalized Laplacian. A graph with at most ``k`` nodes gets columns of zeros. The
    transform fits its own basis, and does not store it.

    Args:
        k: The number of columns.
        attr_name: The attribute that receives the encoding. ``None`` concatenates it
            to ``x``.
        normalization: As in :class:`MMFWavelets`.
        entries_per_node: As in :class:`MMFWavelets`. The smoothest wavelets need few
            entries, so the default is 24, or 16 above 10,000 nodes. Up to 512 nodes it
            is 512, which is faster and gives the exact eigenvectors.
        weight: As in :class:`MMFWavelets`.
        seed: The seed of the fit.
        progress: Whether to show a progress bar for a fit that takes over a second.

    Example:
        >>> data = Data(edge_index=torch.tensor([[0, 1, 2], [1, 2, 3]]), num_nodes=4)
        >>> AddWaveletPE(5)(data).wavelet_pe.norm(dim=0).round().tolist()
        [1.0, 1.0, 1.0, 0.0, 0.0]
    """

    _migrate_state = staticmethod(migrate_add_wavelet_pe)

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
        self.normalization = normalization
        self.weight = weight
        self.progress = progress
        self.seed = seed
        config = self._build_config(entries_per_node)  # validates the arguments
        self.entries_per_node = config.entries_per_node

    @torch.inference_mode(False)
    def forward(self, data: Data) -> Data:
        def compute_attributes(edges: Edges, nodes: slice) -> dict[str, Tensor]:
            encoding = self._compute_encoding(edges).to(edges.edge_index.device)
            if self.attr_name is None and data.x is not None:
                x = data.x[nodes]
                if x.is_floating_point():
                    encoding = encoding.to(x.dtype)
                encoding = torch.column_stack([x, encoding])
            return {self.attr_name or "x": encoding}

        edges = storage.read_data_edges(data, self.weight)
        if self.attr_name is None and data.x is not None:
            _validate_features(data.x, edges.num_nodes)
        return add_graph_attributes(data, edges, compute_attributes)

    def _build_config(self, entries_per_node: int | None) -> WaveletConfig:
        options = {"seed": self.seed}
        if not self.progress:
            options["progress"] = False
        return WaveletConfig(
            matrix=None,
            normalization=self.normalization,
            entries_per_node=entries_per_node,
            dtype=torch.float32,
            options=options,
        )

    def _compute_encoding(self, edges: Edges) -> Tensor:
        size = edges.num_nodes
        validate_node_count(size)
        validate_entry_count(size * self.k, f"pass a smaller k than {self.k:,}")
        config = self._build_config(self.entries_per_node or _choose_entry_count(size))
        graph = symmetrize_edges(edges)
        blocks, frequency, level, _ = config.fit_basis(graph)
        if self.normalization == "sym":
            frequency[np.delete(np.arange(size), graph.pairs[graph.weight != 0])] = 1
        index = np.lexsort((-level, frequency))[1 : self.k + 1]
        coefficients = np.zeros((size, self.k), np.float32)
        coefficients[index, np.arange(len(index))] = 1
        return ops.block_matmul(
            blocks, torch.from_numpy(coefficients), dim=0, transpose=False
        )

    def __repr__(self) -> str:
        # PyG detects a changed pre_transform only by its repr.
        return (
            f"{type(self).__name__}({self.k}, attr_name={self.attr_name!r}, "
            f"normalization={self.normalization!r}, "
            f"entries_per_node={self.entries_per_node}, weight={self.weight!r}, "
            f"seed={self.seed})"
        )


def _choose_entry_count(num_nodes: int) -> int:
    """Return the default of ``entries_per_node``."""
    if num_nodes <= MAX_CORE_SIZE:  # the whole graph is then the diagonalized core
        return MAX_CORE_SIZE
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
