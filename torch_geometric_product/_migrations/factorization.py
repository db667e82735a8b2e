"""Reads a ``CartesianFactorize`` of format 1 or 2, which stored its private objects."""

import sys
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch_geometric.data import Data

# Format 2 also names Factorizer, Template and AxisTemplates, in modules that exist.
_REMOVED_CLASSES = {
    "factorization.factorizer": ["Factorizer"],
    "factorization.pinning": ["Template"],
    "product.arcs": ["Arcs"],
    "product.projection": ["Factorization", "Product"],
}


class _StoredObject:
    """Receives the attributes of an instance, or the fields of a named tuple."""

    fields: tuple

    def __new__(cls, *fields: object) -> Self:
        instance = super().__new__(cls)
        instance.fields = fields
        return instance


for _path, _names in _REMOVED_CLASSES.items():
    _module = ModuleType(f"torch_geometric_product.{_path}")
    vars(_module).update(dict.fromkeys(_names, _StoredObject))
    sys.modules[_module.__name__] = _module


def migrate_transform(state: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the transform's constructor."""
    options = state["_factorizer"]
    return {
        "num_factors": state["num_factors"],
        "like": options.like and [t and _read_template(t) for t in options.like],
        "rtol": options.rtol,
        "search": options.search,
        "weight": state["weight"],
        "approximate": getattr(options, "approximate", False),
    }


def _read_template(template: Any) -> Data:
    num_nodes, source, target, weight, _ = template.arcs.fields
    edge_index = torch.from_numpy(np.stack([source, target])).long()
    return Data(edge_index=edge_index, edge_weight=weight, num_nodes=num_nodes)
