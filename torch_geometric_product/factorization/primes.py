"""Finds the prime factors of a graph, by Imrich and Peterin's labeling.

1. ``search`` finds the DAG of shortest paths from a root in each component.
2. :class:`Labeling` factors that DAG, whose primes are at least as fine as the graph's.
3. ``project_onto_factors`` checks the resulting coordinates against every arc and
   weight. A failure merges colors (candidate factors), and step 2 runs again.
4. For a disconnected graph, :func:`_extract_shared_primes` combines the components.
"""

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import Arcs, find_roots
from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._array_graph.projection import (
    Coordinatization,
    Factorization,
    merge_dependent_axes,
    project_onto_factors,
)
from torch_geometric_product.factorization import search
from torch_geometric_product.factorization._lazy import kernels
from torch_geometric_product.factorization.isomorphism import IsomorphismMatcher
from torch_geometric_product.factorization.node_order import (
    is_row_major,
    locate_factor_nodes,
    rank_by_position,
)
from torch_geometric_product.factorization.search import ShortestPathDAG


def find_primes(
    arcs: Arcs, rtol: float, use_dijkstra: bool = False, pos: ndarray | None = None
) -> Factorization:
    """Return the unsorted primes, whose nodes are numbered by first occurrence.

    ``pos`` only aligns the components of a disconnected graph.
    """
    length = None
    if use_dijkstra and arcs.weight is not None:
        length = search.quantize_weights(arcs.weight, arcs.num_nodes, rtol)
    graph = search.build_undirected_csr(arcs, length)
    dag = search.rank_by_bfs(graph)
    if _is_trivially_prime(graph, dag):
        return to_single_factor(arcs)
    if length is not None:
        search.rerank_by_dijkstra(graph, dag)
    labeling = Labeling(dag)
    while not (dag.is_connected and labeling.has_one_color()):
        coords = labeling.compute_coordinates()
        if coords is None:
            continue
        factors = project_onto_factors(arcs, coords, rtol)
        if factors is None:
            continue
        if dag.is_connected:
            return coords.to_factorization(factors)
        shared = _combine_components(coords, factors, rtol, pos=pos)
        if shared is None:
            break
        return merge_dependent_axes(arcs, shared, rtol)
    return to_single_factor(arcs)


def to_single_factor(arcs: Arcs) -> Factorization:
    """Return the graph as its own only factor. A single node is the empty product."""
    factors = [arcs] * (arcs.num_nodes > 1)
    coord = np.arange(arcs.num_nodes)[:, None]
    return Factorization(coord[:, : len(factors)], factors)


def _is_trivially_prime(graph: CSR, dag: ShortestPathDAG) -> bool:
    """Detect a leaf or components of coprime sizes, which most real graphs have."""
    if not dag.is_connected:
        return np.gcd.reduce(dag.component_ptr) == 1
    root = dag.order[0]
    return graph.row_ptr[root + 1] - graph.row_ptr[root] < 2


class Labeling:
    """Colors the edges at each root, and extends the colors to coordinates.

    A color is identified by the rank of a child of a root. Colors are only ever merged,
    and only if they belong to the same prime.
    """

    def __init__(self, dag: ShortestPathDAG) -> None:
        num_nodes = len(dag.rank)
        self.dag = dag
        self.nodes = np.zeros(num_nodes + 1, kernels.labeling.NODE_DTYPE)
        kernels.labeling.initialize_nodes(dag.parent_ptr, dag.parent, self.nodes)
        root_degree = self.nodes["child_count"][dag.component_ptr[:-1]]
        self.union_find_parent = np.arange(num_nodes, dtype=np.int32)
        self.root_neighbors = np.empty(root_degree.sum(), np.int32)
        kernels.labeling.merge_root_neighbors(
            dag.component_ptr,
            dag.parent_ptr,
            dag.parent,
            self.union_find_parent,
            self.root_neighbors,
            neighbor_index=np.full(num_nodes, -1, np.int32),
            spans_square=np.zeros((root_degree.max(),) * 2, bool),
        )

    def has_one_color(self) -> bool:
        colors = find_roots(self.union_find_parent, self.root_neighbors)
        return not np.count_nonzero(colors != colors[0])

    @np.errstate(over="ignore")  # without the JIT, NumPy warns when a hash wraps
    def compute_coordinates(self) -> Coordinatization | None:
        """Return one axis for each color, or merge some colors and return ``None``."""
        colors = find_roots(self.union_find_parent, self.root_neighbors)
        self.nodes["color"][self.root_neighbors] = colors
        is_consistent = kernels.labeling.label_nodes(
            self.dag.component_ptr,
            self.nodes,
            self.dag.parent,
            self.union_find_parent,
            table=np.zeros(2 * self.dag.parent_ptr[-1], np.int32),
        )
        if not is_consistent:
            return None
        return self._expand_labels()

    def _expand_labels(self) -> Coordinatization:
        rank = self.dag.rank
        component_ptr = self.dag.component_ptr
        neighbors = self.root_neighbors
        colors = neighbors[self.union_find_parent[neighbors] == neighbors]
        component = component_ptr.searchsorted(colors, "right") - 1
        axis = np.arange(len(colors)) - component.searchsorted(component)
        axis_of_color = np.empty(len(rank), np.int32)
        axis_of_color[colors] = axis
        # Components with fewer colors get single-node factors, colored by their root.
        color = component_ptr[:-1, None].astype(np.int32).repeat(axis.max() + 1, axis=1)
        color[component, axis] = colors
        shape = np.ones_like(color)
        by_rank = np.empty((len(rank), color.shape[1]), np.int32)
        kernels.labeling.expand_labels(
            component_ptr, self.nodes, axis_of_color, by_rank, shape
        )
        coords = Coordinatization(
            factor_node=by_rank.take(rank, axis=0),
            shape=shape,
            color=color,
            union_find_parent=self.union_find_parent,
        )
        return coords.renumber_by_first_occurrence()


def _combine_components(
    coords: Coordinatization, factors: Arcs, rtol: float, pos: ndarray | None
) -> Coordinatization | None:
    """Return the shared primes, aligned by ``pos`` unless they are row-major."""
    shared = _extract_shared_primes(coords, factors, rtol, pos=None)
    if not shared or pos is None or all(map(is_row_major, shared.factor_node.T[:-1])):
        return shared
    new_index = rank_by_position(coords, pos)  # each component could be reflected
    coords.factor_node = new_index[coords.factor_node]
    factors = factors.renumber_nodes(new_index)
    return _extract_shared_primes(coords, factors, rtol, pos=pos)


def _extract_shared_primes(
    coords: Coordinatization, factors: Arcs, rtol: float, pos: ndarray | None
) -> Coordinatization | None:
    """Combine the components' primes, or return ``None`` if they share none.

    The primes of a disconnected graph are not unique, but this result is: an axis for
    each prime that all components share, and a last, disconnected axis for the rest.
    """
    component_count, axis_count = coords.shape.shape
    component = coords.factor_index[coords.factor_node[:, 0]] // axis_count
    nodes = np.arange(len(component))
    matcher = IsomorphismMatcher(factors, coords.factor_ptr, rtol)
    primes = _sort_component_primes(coords, pos)
    is_unmatched = coords.shape.flatten() > 1
    is_in_smallest = primes // axis_count == coords.component_size.argmin()
    columns = []
    for pattern in primes[is_in_smallest & is_unmatched[primes]]:
        candidates = primes[~is_in_smallest & is_unmatched[primes]]
        matches, mapping = matcher.find_isomorphic(pattern, candidates)
        matches = np.append(pattern, matches)
        matches = matches[np.unique(matches // axis_count, return_index=True)[1]]
        if len(matches) == component_count:  # now the first match in each component
            is_unmatched[matches] = False
            axis = (matches % axis_count)[component]
            columns.append(mapping[coords.factor_node[nodes, axis]])
    if not columns:
        return None
    # The last coordinate is a flat index over each component's unmatched primes.
    shape = np.where(is_unmatched.reshape(-1, axis_count), coords.shape, 1)
    size = shape.prod(axis=1)
    offset = coords.compute_offsets(shape.cumprod(axis=1) // shape * (shape > 1))
    remainder = (size.cumsum() - size)[component]
    remainder += sum(offset[column] for column in coords.factor_node.T)
    coord = np.stack([*columns, remainder], axis=1)
    return Coordinatization.from_coord(coord).renumber_by_first_occurrence()


def _sort_component_primes(coords: Coordinatization, pos: ndarray | None) -> ndarray:
    """Order all primes so that isomorphic ones correspond between components.

    The keys do not depend on the search: the direction in ``pos``; the sum of the nodes
    at coordinate 0, which grows with the axis in a row-major product; and their hash.
    """
    nodes = np.arange(len(coords.factor_node))
    node_hash = nodes * nodes * 0x5851F42D4C957F2D >> 40
    sums = np.zeros((2, len(coords.factor_index)), np.int64)
    for column in coords.factor_node.T:
        np.add.at(sums[0], column, node_hash)
        np.add.at(sums[1], column, nodes)
    keys = list(sums[:, coords.factor_ptr[:-1]])
    if pos is not None:
        keys.append(locate_factor_nodes(coords, pos)[1])
    return np.lexsort(keys)
