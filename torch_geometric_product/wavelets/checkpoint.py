"""Converts the wavelets of an axis to and from a state dict or a pickle."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._compat import to_array
from torch_geometric_product._migrations.wavelets import fits_own_graph
from torch_geometric_product.wavelets import storage
from torch_geometric_product.wavelets.axis import WaveletAxis
from torch_geometric_product.wavelets.entries import BlockEntries, raise_corrupted
from torch_geometric_product.wavelets.laplacian import UndirectedGraph
from torch_geometric_product.wavelets.stages import Wavelets

STATE_NAMES = [*storage.TENSOR_NAMES, "wavelet_version"]

_ORTHOGONALITY_TOLERANCE = 1e-5  # float32 meets it, and half precision does not


def build_state(axis: WaveletAxis) -> dict[str, Tensor]:
    """Return the tensors of ``STATE_NAMES``, on the device of ``axis``."""
    tensors = [
        *map(torch.from_numpy, BlockEntries.from_blocks(axis.blocks)),
        axis.frequency.clone(),
        axis.level.int(),
        torch.tensor([axis.version, axis.checksum, _compute_graph_checksum(axis)]),
    ]
    tensors = [tensor.to(axis.frequency.device) for tensor in tensors]
    return dict(zip(STATE_NAMES, tensors, strict=True))


def load_state(axis: WaveletAxis, state: Mapping[str, Tensor]) -> WaveletAxis:
    """Return the wavelets of ``state`` if they belong to the graph of ``axis``.

    Return ``axis`` if they belong to another graph, or are a rounded copy of its own.
    """
    try:
        stored = _read_state_of_graph(axis, state)
    except ValueError:
        if _is_rounded_copy(state, build_state(axis)):
            return axis
        raise
    if stored is None:
        return axis
    return stored.convert_tensors(lambda _: axis.frequency[:0])


def pack_axis(axis: WaveletAxis) -> dict[str, Any]:
    """Return the pickled form of ``axis``, which names no class of this package."""
    return build_state(axis) | {
        "relative_frequency": axis.relative_frequency,
        "max_level": axis.max_level,
        "graph_ptr": axis.blocks.graph_ptr.copy(),
        "graph": axis.graph and tuple(axis.graph),
    }


def unpack_axis(state: Mapping[str, Any]) -> WaveletAxis:
    """Return the verified axis, on the device to which its tensors were loaded."""
    graph = state["graph"] and UndirectedGraph(*state["graph"])
    axis = _read_axis(state, state["graph_ptr"], graph)
    return dataclasses.replace(
        axis.convert_tensors(lambda _: state["wavelet_frequency"][:0]),
        relative_frequency=state["relative_frequency"],
        max_level=state["max_level"],
    )


def _read_state_of_graph(
    axis: WaveletAxis, state: Mapping[str, Tensor]
) -> WaveletAxis | None:
    """Return the stored wavelets, or ``None`` unless they belong to ``axis.graph``."""
    _, checksum, graph_checksum = _read_header(state)
    if axis.graph is None:
        return None
    if graph_checksum == _compute_graph_checksum(axis):
        return _read_axis(state, axis.blocks.graph_ptr, axis.graph)
    is_same_size = state["wavelet_level"].shape == axis.level.shape
    if graph_checksum or checksum == axis.checksum or not is_same_size:
        return None
    stored = _read_axis(state, np.array([0, len(axis.level)]), axis.graph)
    return stored if fits_own_graph(stored) else None


def _read_header(state: Mapping[str, Tensor]) -> list[int]:
    """Return the version, and the checksums of the entries and of the graph or 0."""
    size = min(max(state["wavelet_version"].numel(), 2), 3)
    header = storage.read_array(state, "wavelet_version", (size,), torch.int64)
    storage.validate_version(str(header[0]))
    return [*header.tolist(), 0][:3]


def _read_axis(
    state: Mapping[str, Tensor], graph_ptr: np.ndarray, graph: UndirectedGraph | None
) -> WaveletAxis:
    version, checksum, _ = _read_header(state)
    entries, frequency, level = storage.read_tensors(
        state, num_nodes=graph_ptr[-1], num_entries=state["wavelet_stage"].numel()
    )
    # The entries of a graph are contiguous, which is all that a binary search needs.
    bounds = np.array([graph_ptr, entries.index[0].searchsorted(graph_ptr)])
    bounds[1, [0, -1]] = 0, len(entries.weight)
    blocks = entries.to_blocks(bounds)
    _validate_orthogonality(blocks)
    if not (np.isfinite(frequency).all() and (level >= 1).all()):
        raise_corrupted("wavelet_frequency or wavelet_level is out of range")
    if checksum < 0:
        checksum = storage.combine_checksums(entries.compute_checksums(bounds))
    wavelets = Wavelets(blocks, frequency, level, version)
    return WaveletAxis.from_wavelets(wavelets, checksum, graph)


def _validate_orthogonality(blocks: ops.Blocks) -> None:
    """Check ``B Bᵀ v = v`` for each block B and a generic vector v."""
    weight, weight_ptr, _, node_ptr = map(to_array, blocks.flatten())
    sizes = np.diff(node_ptr)
    for m in np.unique(sizes):
        starts = weight_ptr[:-1][sizes == m, None]
        stack = weight[starts + np.arange(m * m)].reshape(-1, m, m)
        vector = np.cos(np.arange(m) + 0.5)
        residual = np.matvec(stack, vector @ stack) - vector
        if not (np.abs(residual) <= _ORTHOGONALITY_TOLERANCE).all():
            raise ValueError(
                "the stored wavelet basis is corrupted: wavelet_weight is not "
                "orthogonal; when you cast or average checkpoints, copy the wavelet_* "
                "tensors of one of them unchanged"
            )


def _is_rounded_copy(state: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> bool:
    """Return whether ``state`` is ``own``, after a cast or an average with itself."""
    pairs = [(state[name].cpu(), own[name].cpu()) for name in storage.TENSOR_NAMES]
    return all(
        a.shape == b.shape and torch.allclose(a.double(), b.to(a.dtype).double())
        for a, b in pairs
    )


def _compute_graph_checksum(axis: WaveletAxis) -> int:
    """Return a positive integer that is exact in float32, or 0 without a graph.

    The weights are rounded to bfloat16, since another machine may round them otherwise.
    """
    if axis.graph is None:
        return 0
    size = axis.graph.num_nodes
    weight = torch.from_numpy(axis.graph.weight).bfloat16().double()
    (checksum,) = storage.compute_graph_checksums(
        axis.graph._replace(weight=to_array(weight)),
        node_values=(np.zeros(size, np.float32), np.zeros(size, np.int32)),
        bounds=np.array([[0, size]]),
    )
    return int(checksum) % (2**24 - 3) + 1
