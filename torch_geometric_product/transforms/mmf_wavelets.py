"""The transform that adds a wavelet basis to a graph."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from torch_geometric_product._graph_io import Edges, WeightKey
from torch_geometric_product._migrations.mmf import migrate_mmf_wavelets
from torch_geometric_product._serialization import Serializable
from torch_geometric_product.transforms._batch import add_graph_attributes
from torch_geometric_product.wavelets import storage
from torch_geometric_product.wavelets.fit import WaveletConfig, validate_node_count
from torch_geometric_product.wavelets.laplacian import symmetrize_edges


class MMFWavelets(Serializable, BaseTransform):
    r"""Fits a graph's MMF wavelets, and stores them in attributes named ``wavelet_*``.

    Read the basis, of one graph or of a batch, with :meth:`WaveletBasis.from_data`. Put
    this transform after any that change the graph. It ignores self loops, and
    symmetrizes a directed graph: each pair of nodes gets the weight of its heavier
    direction.

    By default, the wavelets form a multiresolution analysis: each connected component
    has one father wavelet, the null vector of its Laplacian, and about
    :math:`\log_2 n` levels of mother wavelets.

    Args:
        matrix: Selects the fit of Hy and Kondor's paper instead, and names the matrix
            that :func:`fit_mmf` factorizes: ``"laplacian"`` is the normalized
            Laplacian :math:`L`, and ``"diffusion"`` is :math:`(I - L/2)^6`.
        normalization: ``"sym"`` uses :math:`I - D^{-1/2} A D^{-1/2}`, whose null vector
            is the square root of the degrees. ``None`` uses :math:`D - A`, whose null
            vector is constant, so that every approximation keeps the mean of a signal.
        entries_per_node: The most entries that the basis stores for each node, at least
            8. More entries give more exact filters, and take more time. The default is
            half the number of nodes, up to 64.
        weight: The attribute that holds the weights, or ``False`` for none. The default
            is ``edge_weight``, ``weight`` or a 1-D floating-point ``edge_attr``.
        dtype: The dtype of the stored basis, float32 or float64.
        **options: ``seed`` and ``progress`` apply to both fits. Any other option of
            :func:`fit_mmf`, such as ``k`` or ``select``, selects the paper's fit, by
            default of ``"diffusion"``. ``k`` and ``core_size`` are reduced for graphs
            that are too small for them. If no size is given, graphs of 513 to 131,071
            nodes get ``k=8``.

    Example:
        >>> data = Data(edge_index=torch.tensor([[0, 1, 2], [1, 2, 3]]), num_nodes=4)
        >>> MMFWavelets()(data).wavelet_level.sort().values.tolist()
        [1, 1, 2, 3]
    """

    _derived_names = ("_config",)
    _migrate_state = staticmethod(migrate_mmf_wavelets)

    def __init__(
        self,
        matrix: str | None = None,
        *,
        normalization: str | None = "sym",
        entries_per_node: int | None = None,
        weight: WeightKey = None,
        dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> None:
        self.matrix = matrix
        self.normalization = normalization
        self.entries_per_node = entries_per_node
        self.weight = weight
        self.dtype = dtype
        self.options = options
        self._derive_attributes()

    def _derive_attributes(self) -> None:
        self._config = WaveletConfig(
            matrix=self.matrix,
            normalization=self.normalization,
            entries_per_node=self.entries_per_node,
            dtype=self.dtype,
            options=self.options,
        )

    @torch.inference_mode(False)
    def forward(self, data: Data) -> Data:
        edges = storage.read_data_edges(data, self.weight)
        key = storage.choose_stored_key(data, self.weight)
        del data.wavelet_key

        def compute_attributes(edges: Edges, _: slice) -> dict[str, Tensor | str]:
            validate_node_count(edges.num_nodes)
            graph = symmetrize_edges(edges)
            wavelets = self._config.fit_basis(graph)
            attributes = storage.build_attributes(edges, graph, wavelets)
            if key is not None:
                attributes["wavelet_key"] = key
            return attributes

        return add_graph_attributes(data, edges, compute_attributes)

    def __repr__(self) -> str:
        # PyG detects a changed pre_transform only by its repr.
        config = self._config
        fit = f"matrix={config.matrix!r}"
        if config.matrix is None:
            fit = (
                f"normalization={config.normalization!r}, "
                f"entries_per_node={config.entries_per_node}"
            )
        options = "".join(f", {k}={v!r}" for k, v in sorted(config.options.items()))
        return (
            f"{type(self).__name__}({fit}, weight={self.weight!r}, "
            f"dtype={config.dtype}{options})"
        )
