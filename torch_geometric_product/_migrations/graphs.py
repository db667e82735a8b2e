"""Converts the pickled factors and product graphs of formats 1 and 2."""

from typing import Any

import torch
from torch.nn import Parameter

from torch_geometric_product._serialization import State

_FACTOR_KEYS = (
    *("num_nodes", "lambda_max", "batch_size", "directed", "_index", "_is_transposed"),
    *("_loop_ids", "_non_loop_ids", "_offsets", "_index_version", "_kept"),
    *("_moved_to", "_snapshots", "_cache"),
)


class InducedFactor:
    """A part of a subgraph in format 2. It is ignored, and derived again."""

    def __setstate__(self, state: State) -> None:
        pass


def migrate_factor(state: State) -> State:
    stored = {key: state.pop(key, None) for key in _FACTOR_KEYS if key in state}
    index: Any = stored.get("_index")
    size = stored["num_nodes"] or 1
    arguments = {
        "edge_index": index,
        "num_nodes": size,
        "is_transposed": stored.get("_is_transposed", False),
        "lambda_max": (),
    }
    if stored.get("lambda_max") is not None:
        arguments["lambda_max"] = tuple(stored["lambda_max"].flatten().tolist())
    state["_learnable_names"] = ()
    for name, attribute in (("weight", "weight"), ("edge_attr", "_attr")):
        arguments[name] = None
        value = state.get(attribute)
        if attribute in state["_parameters"] or getattr(value, "requires_grad", False):
            state["_learnable_names"] += (name,)
        else:
            arguments[name] = state.pop(attribute, None)
    weight = state["_parameters"].get(
        "weight", state.get("weight", arguments["weight"])
    )
    if "_kept" in stored and _is_complete_matrix(weight, index, size):
        arguments["is_transposed"] = size > 1 and bool(index[0, 1])
        arguments["edge_index"] = None
    if weight is None and index is None:  # an AnyLengthPath or an AdaptiveFactor
        arguments["edge_index"] = torch.empty(2, 0, dtype=torch.long)
    if "directed" in stored:
        state["_is_directed"] = stored["directed"]
    if arguments["edge_index"] is None and type(weight) is not Parameter:
        state["_device_tensor"] = torch.empty(0, device=weight.device)
    return state | {"_arguments": arguments}


def _is_complete_matrix(weight: Any, index: Any, size: int) -> bool:
    """In format 1, a learnable matrix has n² edges."""
    if weight is None or weight.layout != torch.strided:
        return False
    return weight.shape == (size, size) and index.size(1) == size**2


def migrate_product_graph(state: State) -> State:
    for key in ("shape", "_position", "_node", "_isotropic_cache"):
        state.pop(key, None)
    state["_names"] = state.pop("names")
    state["_coord"] = state.pop("coord")
    parts = state.pop("_parts", None)
    if parts is not None and not state.pop("_is_induced"):
        # Each factor's part lists all self loops.
        edges = [parts[0].edges(self_loops=True), *(part.edges() for part in parts[1:])]
        index, weight, size, attr = zip(*edges, strict=True)
        state["_own_edges"] = type(parts[0])(
            torch.cat(index, dim=1),
            edge_weight=None if weight[0] is None else torch.cat(weight),
            num_nodes=size[0],
            edge_attr=None if attr[0] is None else torch.cat(attr),
        )
    return state
