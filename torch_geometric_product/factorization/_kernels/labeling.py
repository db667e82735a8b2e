"""Imrich and Peterin's labeling, on the DAG of shortest paths from a root.

Nodes are identified by rank, so parents precede their children. A component is a range
of ranks in ``component_ptr``, and its lowest rank is its root.

Each child of the root starts with its own *color*, a candidate factor. The *layer* of a
color is the copy of its factor that contains the root. A node's coordinates are a
linked list of layer nodes: ``head`` is the one of the highest color, and ``tail`` is
the node that has the remaining coordinates. A label therefore has constant size for
any number of colors.

A node outside the layers of the true primes is labeled consistently whenever all its
ancestors are. So the first node that fails lies in one such layer, with all its
ancestors, and their colors belong to one prime.
"""

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph._kernels import merge_sets
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product._jit.simd import prefetch
from torch_geometric_product.factorization._kernels.records import build_record_dtype

FAILED = -1  # the head of a node that has no consistent label
HUB_CHILD_COUNT = 8192  # the hash set of a node with more children exceeds the cache
# One record for each node, so that a visit costs one cache miss.
NODE_DTYPE = build_record_dtype(
    parent_start=np.int32,  # offset in ``parent``; the next node's is the end
    child_count=np.int32,
    table_start=np.int32,  # offset of its hash set, which has two slots for each child
    color=np.int32,
    head=np.int32,
    tail=np.int32,
    head_mark=np.int32,  # the last node whose head has this node as a parent
    tail_mark=np.int32,  # the same for the tail
)


@kernel
def initialize_nodes(parent_ptr: ndarray, parent: ndarray, nodes: ndarray) -> None:
    """Fill the fields that do not depend on the colors. ``nodes`` holds zeros."""
    for i in range(parent_ptr[-1]):
        prefetch(nodes, parent[min(i + 32, len(parent) - 1)])
        nodes[parent[i]].child_count += 1
    slot_count = 0
    for v in range(len(nodes)):
        nodes[v].parent_start = parent_ptr[v]
        nodes[v].table_start = slot_count
        slot_count += 2 * nodes[v].child_count


@kernel
def merge_root_neighbors(
    component_ptr: ndarray,
    parent_ptr: ndarray,
    parent: ndarray,
    union_find_parent: ndarray,
    root_neighbors: ndarray,
    neighbor_index: ndarray,
    spans_square: ndarray,
) -> None:
    """List each root's children, and merge the colors of any two that span no square.

    ``neighbor_index`` holds -1. ``spans_square`` is a false matrix with a row for each
    child of a root; roots have minimum degree, so its size is at most the arc count.
    """
    offset = 0
    for component in range(len(component_ptr) - 1):
        root = component_ptr[component]
        degree = 0
        neighbors = root_neighbors[offset:]
        for v in range(root + 1, component_ptr[component + 1]):
            a = b = -1
            for i in range(parent_ptr[v], parent_ptr[v + 1]):
                if parent[i] == root:
                    neighbors[degree] = v
                    neighbor_index[v] = degree
                    degree += 1
                elif neighbor_index[parent[i]] >= 0:
                    b = a
                    a = neighbor_index[parent[i]]
            if b >= 0:
                spans_square[a, b] = spans_square[b, a] = True
        for a in range(degree):
            for b in range(degree):
                if not spans_square[a, b]:
                    merge_sets(union_find_parent, neighbors[a], neighbors[b])
                spans_square[a, b] = False
        offset += degree


@kernel
def label_nodes(
    component_ptr: ndarray,
    nodes: ndarray,
    parent: ndarray,
    union_find_parent: ndarray,
    table: ndarray,
) -> bool:
    """Label every node, and return whether none failed. A failure merges colors.

    The roots' children already have their colors, and ``table`` holds zeros.
    """
    is_consistent = True
    for component in range(len(component_ptr) - 1):
        root = component_ptr[component]
        nodes[root].color = -1
        nodes[root].head = nodes[root].tail = root
        nodes[root].head_mark = nodes[root].tail_mark = 0
        for v in range(root + 1, component_ptr[component + 1]):
            _prefetch_parents(nodes, parent, table, nodes[v].parent_start)
            nodes[v].head_mark = nodes[v].tail_mark = 0
            _infer_label(v, root, nodes, parent)
            if nodes[v].head in (FAILED, v):
                continue
            if not (
                _has_product_neighbors(v, root, nodes, parent)
                and _insert_label(v, nodes, parent, table)
            ):
                nodes[v].head = FAILED
                is_consistent = False
                for u in _get_parents(v, nodes, parent):
                    while u != root:
                        merge_sets(union_find_parent, np.int32(v), nodes[u].color)
                        u = nodes[u].tail
    return is_consistent


@helper(inline="always")
def _get_parents(v: int, nodes: ndarray, parent: ndarray) -> ndarray:
    return parent[nodes[v].parent_start : nodes[v + 1].parent_start]


@helper(forceinline=True)
def _prefetch_parents(
    nodes: ndarray, parent: ndarray, table: ndarray, offset: int
) -> None:
    """Prefetch upcoming parents, which are scattered in memory in a graph with hubs."""
    if offset + 34 < nodes[-1].parent_start:
        for i in range(offset, offset + 2):
            prefetch(nodes, parent[i + 32])
            prefetch(nodes, parent[i + 32] + 1)
            prefetch(parent, nodes[parent[i + 16]].parent_start)
            prefetch(table, nodes[parent[i + 16]].table_start)


@helper(forceinline=True)
def _infer_label(v: int, root: int, nodes: ndarray, parent: ndarray) -> None:
    """Give ``v`` the only label that the labels of its parents allow."""
    head = tail = root
    color = -1  # becomes the highest color among the parents
    for u in _get_parents(v, nodes, parent):
        if nodes[u].head == FAILED:  # an inherited failure justifies no merge
            nodes[v].head = FAILED
            return
        if nodes[u].color > color or (nodes[u].color == color and nodes[u].head > head):
            color = nodes[u].color
            head = nodes[u].head
    if head == root:
        color = nodes[v].color
    is_in_layer = True
    for u in _get_parents(v, nodes, parent):
        remainder = nodes[u].tail if nodes[u].color == color else u
        is_in_layer &= (remainder == root) & ((u != root) | (nodes[v].color == color))
        if nodes[u].head != head:
            tail = remainder
    nodes[v].color = color
    nodes[v].tail = tail
    nodes[v].head = v if is_in_layer else head


@helper(forceinline=True)
def _has_product_neighbors(v: int, root: int, nodes: ndarray, parent: ndarray) -> bool:
    """Return whether ``v`` has the child count and parents of (h, t) in a product.

    For head h and tail t, those parents are all (parent of h, t) and (h, parent of t).
    """
    h = nodes[v].head
    t = nodes[v].tail
    parents = _get_parents(v, nodes, parent)
    head_parents = _get_parents(h, nodes, parent)
    tail_parents = _get_parents(t, nodes, parent)
    child_count = nodes[h].child_count + nodes[t].child_count - nodes[root].child_count
    parent_count = len(head_parents) + len(tail_parents)
    if nodes[v].child_count != child_count or len(parents) != parent_count:
        return False
    for u in head_parents:
        nodes[u].head_mark = v
    for u in tail_parents:
        nodes[u].tail_mark = v
    is_valid = True
    for u in parents:
        a = root  # (a, b) are the coordinates of u, split like (h, t)
        b = u
        if nodes[u].color == nodes[v].color:
            a = nodes[u].head
            b = nodes[u].tail
        changes_head = (b == t) & (nodes[a].head_mark == v)
        changes_tail = (a == h) & (nodes[b].tail_mark == v)
        is_valid &= changes_head | changes_tail
    return is_valid


@helper(forceinline=True)
def _insert_label(v: int, nodes: ndarray, parent: ndarray, table: ndarray) -> bool:
    """Insert the label of ``v`` into a hash set; return ``False`` for a duplicate.

    A duplicate has the same parents, so each parent has its own set. The lowest parent
    that is not a hub is used, since its set is still cached from the previous child.
    """
    best = 1 << 62
    for u in _get_parents(v, nodes, parent):
        best = min(best, np.int64(max(nodes[u].child_count, HUB_CHILD_COUNT)) << 32 | u)
    best_parent = nodes[best & 0xFFFFFFFF]
    start = best_parent.table_start
    capacity = 2 * best_parent.child_count
    head = nodes[v].head
    tail = nodes[v].tail
    digest = (np.int64(head) << 32 | tail) * 0x5851F42D4C957F2D
    digest = (digest ^ digest >> 32) * 0x2545F4914F6CDD1D >> 32 & 0xFFFFFFFF
    slot = digest * capacity >> 32
    while table[start + slot] != 0:
        other = nodes[table[start + slot]]
        if other.head == head and other.tail == tail:
            return False
        slot += 1
        if slot == capacity:
            slot = 0
    table[start + slot] = v
    return True


@kernel
def expand_labels(
    component_ptr: ndarray,
    nodes: ndarray,
    axis_of_color: ndarray,
    factor_node: ndarray,
    shape: ndarray,
) -> None:
    """Expand the linked lists into ``factor_node``, which has a row for each rank.

    ``shape`` has a row of ones for each component, and receives its factors' sizes.
    """
    next_id = 0
    axis_count = factor_node.shape[1]
    for component in range(len(component_ptr) - 1):
        root = component_ptr[component]
        end = component_ptr[component + 1]
        for v in range(root + 1, end):
            if nodes[v].head == v:
                shape[component, axis_of_color[nodes[v].color]] += 1
        for j in range(axis_count):
            factor_node[root, j] = next_id
            next_id += shape[component, j]
            shape[component, j] = 1
        for v in range(root + 1, end):
            upcoming = nodes[min(v + 16, end - 1)]
            prefetch(factor_node, upcoming.head * axis_count)
            prefetch(factor_node, upcoming.tail * axis_count)
            head = nodes[v].head
            axis = axis_of_color[nodes[v].color]
            for j in range(axis_count):
                factor_node[v, j] = factor_node[nodes[v].tail, j]
            if head == v:
                factor_node[v, axis] += shape[component, axis]
                shape[component, axis] += 1
            else:
                factor_node[v, axis] = factor_node[head, axis]
