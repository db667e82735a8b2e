"""Converts the pickled product layers of formats 1 and 2."""

from torch_geometric_product._serialization import State


def migrate_anisotropic_conv(state: State) -> State:
    count = len(state["degree"])
    if not isinstance(state["normalization"], tuple):
        state["normalization"] = (state["normalization"],) * count
    state.pop("_form", None)
    return {"dilation": (1,) * count, "off_axis": False} | state


def migrate_product_conv(state: State) -> State:
    return {"off_axis": False} | state


def migrate_product_pool(state: State) -> State:
    state["clusters"] = state.pop("_strides") | state.pop("_clusters")
    for key in ("_cluster_counts", "_axes", "_graph", "_constant_factors"):
        state.pop(key, None)
        state["_modules"].pop(key, None)
    return state
