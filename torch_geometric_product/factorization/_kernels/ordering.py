"""Kernels that order the nodes of a factor by position or by its directed edges."""

from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit.compile import kernel

UNVISITED = -1
_ON_STACK = -2


@kernel
def scatter_min_positions(factor_node: ndarray, pos: ndarray, out: ndarray) -> None:
    """Lower each factor node's row of ``out`` to the minimum ``pos`` of its nodes."""
    for v in range(len(factor_node)):
        for axis in range(factor_node.shape[1]):
            node = factor_node[v, axis]
            for dim in range(pos.shape[1]):
                out[node, dim] = min(out[node, dim], pos[v, dim])


@kernel
def sort_topologically(graph: CSR, stack: ndarray, rank: ndarray) -> bool:
    """Rank each arc's source below its target; return ``False`` if there is a cycle.

    A depth-first search from the highest node down keeps the numbering if it already is
    such an order. ``rank`` holds ``UNVISITED``; ``stack`` has rows of (node, next arc).
    """
    next_rank = len(rank)
    for root in range(len(rank) - 1, -1, -1):
        if rank[root] != UNVISITED:
            continue
        depth = 0
        node = root
        arc = graph.row_ptr[root]
        while depth >= 0:
            rank[node] = _ON_STACK
            if arc == graph.row_ptr[node + 1]:
                next_rank -= 1
                rank[node] = next_rank
                depth -= 1
                node = stack[depth, 0]
                arc = stack[depth, 1]
            elif rank[graph.col[arc]] == UNVISITED:
                stack[depth, 0] = node
                stack[depth, 1] = arc
                depth += 1
                node = graph.col[arc]
                arc = graph.row_ptr[node]
            elif rank[graph.col[arc]] == _ON_STACK:
                return False
            else:
                arc += 1
    return True
