"""Earlier pickles and state dicts of the wavelet basis, layer and models."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_geometric_product._serialization import State

# Pickles of format 1 name ``Blocks`` in this module.
sys.modules["torch_geometric_product.ops.backends.blocks"] = sys.modules[__name__]

UNRECORDED_BASIS = -1  # the basis_checksum of a layer of format 1
_PAPER_VERSION = 1  # the only fit of format 1
_EXACT_FREQUENCY_SIZE = 4096  # format 2 estimated the frequencies of larger graphs


class Blocks(NamedTuple):
    """``ops.backends.blocks.Blocks`` of format 1."""

    weight: Tensor
    weight_ptr: Tensor
    node: Tensor
    node_ptr: Tensor
    by_stage: Tensor
    stages: Tensor


class Axis(NamedTuple):
    """``wavelets.axis.Axis`` of format 1."""

    blocks: Blocks
    frequency: Tensor
    level: Tensor
    max_level: Tensor


class FactorBasis(NamedTuple):
    """``wavelets.stages.FactorBasis`` of format 2."""

    blocks: Any  # has the fields of Blocks
    frequency: Tensor
    relative_frequency: Tensor
    level: Tensor
    max_level: Tensor
    version: int
    checksum: int


def _fit_axes() -> None:
    """``wavelets.basis._fit_axes`` of format 2, which a ``partial`` names."""


def migrate_basis(state: State) -> State:
    """Only a product's basis with the default options stored its edges."""
    graphs = [None] * len(state["axes"])
    state["fit_arguments"] = None
    if (refit := state.pop("_refit_axes", None)) is not None:
        config, graphs = refit.args
        state["fit_arguments"] = _get_default_arguments(config.dtype, config.options)
    state["axes"] = [*map(_migrate_axis, state["axes"], graphs, strict=True)]
    state["position"] = None
    if (order := state.pop("_order", None)) is not None:
        state["position"] = order.position
    if (grid := state.pop("_modules").get("_grid")) is not None:
        state["position"] = grid.node_order.position
    state.pop("_grid", None)
    return state | {"_modules": {}}


def _get_default_arguments(dtype: torch.dtype, options: State) -> State:
    defaults = {"matrix": None, "normalization": "sym", "entries_per_node": None}
    return defaults | {"dtype": dtype, "options": options}


def _migrate_axis(axis: Axis | FactorBasis, graph: Any) -> State:
    """Return the result of ``wavelets.checkpoint.pack_axis``."""
    if isinstance(axis, Axis):
        blocks, frequency, level, max_level = axis
        axis = FactorBasis(
            blocks=blocks,
            frequency=frequency,
            relative_frequency=frequency,
            level=level,
            max_level=max_level,
            version=_PAPER_VERSION,
            checksum=-1,  # to be computed
        )
    return {
        **_list_entries(axis.blocks),
        "wavelet_frequency": axis.frequency,
        "wavelet_level": axis.level,
        "wavelet_version": torch.tensor([axis.version, axis.checksum]),
        "relative_frequency": axis.relative_frequency,
        "max_level": axis.max_level,
        "graph_ptr": np.array([0, len(axis.level)]),
        "graph": graph and tuple(graph),
    }


def _list_entries(blocks: Blocks) -> State:
    node = blocks.node.cpu()
    node_ptr = blocks.node_ptr.cpu()
    sizes = node_ptr.diff()
    stage = torch.empty_like(sizes)
    counts = blocks.stages[:, 0].cpu()
    stage[blocks.by_stage[:, 0].cpu()] = torch.repeat_interleave(counts)
    block = torch.repeat_interleave(sizes.square())
    entry = torch.arange(len(block)) - blocks.weight_ptr.cpu()[block]
    offsets = torch.stack([entry // sizes[block], entry % sizes[block]])
    return {
        "wavelet_index": node[node_ptr[block] + offsets],
        "wavelet_weight": blocks.weight,
        "wavelet_stage": stage[block],
    }


def refit_missing_basis[T](
    fit_arguments: State | None, fit_axes: Callable[[State], Sequence[T]]
) -> Sequence[T] | None:
    """Return the axes for a state dict of format 1, or ``None`` to keep the current."""
    if fit_arguments is None or fit_arguments != _get_default_arguments(
        fit_arguments["dtype"], fit_arguments["options"]
    ):
        return None
    if fit_arguments["options"].keys() - {"seed", "progress"}:
        return None  # these options select the paper's fit
    warnings.warn(
        "the state dict holds no wavelet basis, as in release 0.1.0, so the basis is "
        "refitted with that release's default, matrix='diffusion'",
        stacklevel=2,
    )
    return fit_axes(fit_arguments | {"matrix": "diffusion"})


def fits_own_graph(axis: Any) -> bool:
    """A state dict of format 2 has no checksum of the edges, so test its wavelets."""
    if len(axis.frequency) == 0:
        return True
    tolerance = 0.05 if len(axis.frequency) > _EXACT_FREQUENCY_SIZE else 1e-3
    return axis.identify_laplacian()[1] < tolerance


def migrate_conv(state: State) -> State:
    if "log_knots" in state:
        state["basis_checksum"] = state.pop("_basis_checksum")
        return state
    return state | {
        "log_knots": False,
        "basis_checksum": UNRECORDED_BASIS,
        "local_conv": None,
    }


def migrate_conv_state_dict(conv: Any) -> None:
    """Configure a layer that loads a state dict of format 1."""
    conv.log_knots = False
    conv.basis_checksum = UNRECORDED_BASIS


def validate_unrecorded_basis(filter: str, axes: Sequence[Any]) -> None:
    """A layer of format 1 can only have been trained on the paper's fit."""
    if all(getattr(axis, "version", None) == _PAPER_VERSION for axis in axes):
        return
    message = (
        "the layer was trained with release 0.1.0, but basis is not from the paper's "
        "fit; pass the basis that it was trained on, or fit one with "
        "matrix='diffusion'"
    )
    if filter != "spectral":
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


def migrate_graph_classifier(state: State) -> State:
    return state | {"aggr": "sum"}
