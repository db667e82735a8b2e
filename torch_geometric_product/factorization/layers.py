"""Gives coordinates to the nodes that edges with axis labels connect."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import find_components
from torch_geometric_product.factorization._lazy import kernels
from torch_geometric_product.factorization.fit import close_gaps
from torch_geometric_product.factorization.squares import Labels, Squares


def find_layers(squares: Squares, labels: Labels, coord: ndarray) -> ndarray:
    """Extend ``coord`` to the largest component of the labeled edges.

    A layer, the nodes with one coordinate on an axis, is connected by the edges of the
    other axes. Missing edges cut it into fragments, which the kernel merges again.
    """
    size, source, target, *_ = squares.edges
    assigned = np.flatnonzero(coord[:, 0] >= 0).astype(np.int32)

    def connect_nodes(edge_mask: ndarray, group: ndarray) -> ndarray:
        member = np.empty(size, np.int32)
        member[group] = assigned
        first = np.r_[source[edge_mask], assigned]
        return find_components(size, first, np.r_[target[edge_mask], member[group]])

    component = connect_nodes(labels.axis >= 0, np.zeros_like(assigned))
    is_core = component == np.bincount(component).argmax()
    label = np.where(is_core[source], labels.axis, -1)
    # A wrong label in a small parallel class must not join two complete layers.
    is_strong = (label >= 0) & (labels.class_size > 3)
    weak = np.flatnonzero((label >= 0) & ~is_strong)
    weak = weak[np.argsort(-labels.class_size[weak], kind="stable")]
    layers = [
        close_gaps(
            np.where(is_core, connect_nodes(is_strong & (label != k), column), -1)
        )
        for k, column in enumerate(coord[assigned].T)
    ]
    # Merges along one axis complete the fibers of the others, so the axes alternate.
    for min_size in (size, 1) if len(assigned) else (size, 16, 4, 1):
        is_kept = is_core.copy()
        for axis in sorted(range(len(layers)), key=lambda k: layers[k].max()):
            root = np.arange(layers[axis].max() + 1)
            is_duplicate = np.zeros(len(root), bool)
            kernels.layers.merge_layers(
                squares.graph,
                is_on_axis=label == axis,
                layer=layers[axis],
                fiber=_number_rows(layers[:axis] + layers[axis + 1 :]),
                weak_edges=squares.endpoints[weak[label[weak] != axis]],
                min_size=min_size,
                parent=root,
                is_duplicate=is_duplicate,
            )
            is_kept &= ~is_duplicate[root][layers[axis]]
            layers[axis] = np.append(close_gaps(root), -1)[layers[axis]]
    cell = _number_rows(layers) + 1
    is_kept &= np.bincount(cell)[cell] == 1
    component = connect_nodes(is_kept[source] & is_kept[target], assigned)
    is_kept &= component == np.bincount(component, is_kept).argmax()
    return np.where(is_kept, layers, -1).T


def _number_rows(columns: Sequence[ndarray]) -> ndarray:
    """Return an ID for each row, equal for equal rows."""
    ids = columns[0]
    for column in columns[1:]:
        ids = np.unique(ids * (column.max() + 2) + column, return_inverse=True)[1]
    return ids
