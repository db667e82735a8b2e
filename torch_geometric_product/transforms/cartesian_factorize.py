"""The transform that adds product coordinates to a graph."""

from collections.abc import Sequence

import torch
from numpy import ndarray
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from torch_geometric_product._array_graph.arcs import read_arcs, to_float_array
from torch_geometric_product._compat import to_array
from torch_geometric_product._graph_io import Edges, WeightKey, read_graph
from torch_geometric_product._migrations.factorization import migrate_transform
from torch_geometric_product._serialization import Serializable
from torch_geometric_product.factorization.factorize import Factorizer, read_positions
from torch_geometric_product.factorization.templates import KnownFactor, merge_primes
from torch_geometric_product.transforms._batch import add_graph_attributes


class CartesianFactorize(Serializable, BaseTransform):
    r"""Factors a graph, and adds each node's coordinates as ``node_coord``.

    No other attribute changes. Pass ``node_coord`` to a layer together with
    ``edge_index``, or build a :class:`ProductGraph`, which is faster, with
    :meth:`ProductGraph.from_data`. Each graph of a ``Batch`` is factored separately. A
    graph that equals the previous one is not factored again.

    Args:
        num_factors: The number of columns, which is fixed so that samples can be
            batched. If a graph has more primes, the smallest are merged into one axis;
            if it has fewer, the last columns are zero. ``None`` gives one column for
            each prime.
        like: The known factors of the first axes, with ``None`` for an unknown one.
        rtol: The relative tolerance on weights, as in :func:`factorize`.
        search: ``"bfs"`` or ``"dijkstra"``, as in :func:`factorize`.
        weight: The attribute that holds the weights, as in :func:`factorize`.
        approximate: Whether to accept a graph that is nearly a product, as in
            :func:`factorize`. Its edges may then change several coordinates, which a
            layer accepts with ``off_axis=True`` or ``off_axis_conv``.

    Shapes:
        - **node_coord:** ``[num_nodes, num_factors]``, of dtype int64.

    Example:
        >>> from torch_geometric_product import ProductGraph
        >>> edge_index = ProductGraph.grid(2, 3).to_data().edge_index
        >>> data = CartesianFactorize()(Data(edge_index=edge_index, num_nodes=6))
        >>> data.node_coord.t().tolist()
        [[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]]
    """

    _derived_names = "_factorizer", "_cache"
    _migrate_state = staticmethod(migrate_transform)

    def __init__(
        self,
        num_factors: int | None = 2,
        like: Sequence[KnownFactor | None] | None = None,
        *,
        rtol: float = 1e-5,
        search: str = "bfs",
        weight: WeightKey = None,
        approximate: bool = False,
    ) -> None:
        self.num_factors = num_factors
        self.like = like
        self.rtol = rtol
        self.search = search
        self.weight = weight
        self.approximate = approximate
        self._derive_attributes()
        if self._factorizer.like:  # copies, which later edits do not change
            self.like = [t and t.to_data() for t in self._factorizer.like]

    def _derive_attributes(self) -> None:
        self._factorizer = Factorizer(
            rtol=self.rtol,
            search=self.search,
            like=self.like,
            num_factors=self.num_factors,
            approximate=self.approximate,
        )
        self._cache: tuple[object, ndarray] | None = None  # the last graph and result

    def forward(self, data: Data) -> Data:
        if not isinstance(data, Data):
            raise TypeError(
                f"CartesianFactorize needs a Data, but got a {type(data).__name__}; "
                "convert it to one, or call factorize"
            )
        edges = read_graph(data, self.weight, "data", with_edge_attr=False)
        pos = read_positions(data, edges.num_nodes)
        column_counts = set()

        def compute_attributes(graph: Edges, nodes: slice) -> dict[str, Tensor]:
            coord = self._compute_coord(graph, None if pos is None else pos[nodes])
            column_counts.add(coord.shape[1])
            if len(column_counts) > 1:
                raise ValueError(
                    f"the graphs of the batch have {sorted(column_counts)} primes, so "
                    "their node_coord cannot be concatenated; pass num_factors"
                )
            return {"node_coord": torch.from_numpy(coord.copy()).to(graph.edge_index)}

        return add_graph_attributes(data, edges, compute_attributes)

    def _compute_coord(self, edges: Edges, pos: ndarray | None) -> ndarray:
        arrays = [to_array(edges.edge_index.cpu())]
        if edges.edge_weight is not None:
            arrays.append(to_float_array(edges.edge_weight))
        if pos is not None:
            arrays.append(pos)
        key = edges.num_nodes, [(a.dtype, a.shape, a.tobytes()) for a in arrays]
        cache = self._cache  # read once: another thread may replace it
        if cache is not None and cache[0] == key:
            return cache[1]
        result = self._factorizer.find_factors(read_arcs(edges), pos)
        coord = result.coord
        column_count = self._factorizer.num_factors
        if column_count and column_count != coord.shape[1]:
            coord = merge_primes(result, range(coord.shape[1]), column_count)
        self._cache = key, coord
        return coord

    def __repr__(self) -> str:
        # PyG detects a changed pre_transform only by this string.
        options = self._factorizer
        return (
            f"{type(self).__name__}(num_factors={options.num_factors}, "
            f"like={options.like}, rtol={options.rtol}, search={options.search!r}, "
            f"weight={self.weight!r}{', approximate=True' * options.approximate})"
        )
