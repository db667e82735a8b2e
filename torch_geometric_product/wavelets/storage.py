"""Stores a basis in the attributes of a ``Data``, and validates it.

docs/formats.md describes the format. A change to it, the checksums included, needs a
new version, and every earlier version must still be read.
"""

import copy
import zlib
from collections.abc import Mapping

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch_geometric.data import Batch, Data

from torch_geometric_product import ops
from torch_geometric_product._compat import to_array
from torch_geometric_product._graph_io import (
    Edges,
    WeightKey,
    get_weight_key,
    read_graph,
)
from torch_geometric_product.wavelets._lazy import kernels
from torch_geometric_product.wavelets.axis import WaveletAxis
from torch_geometric_product.wavelets.entries import (
    BlockEntries,
    raise_corrupted,
    to_float32_bits,
)
from torch_geometric_product.wavelets.laplacian import UndirectedGraph, symmetrize_edges
from torch_geometric_product.wavelets.stages import (
    MULTIRESOLUTION_VERSION,
    PAPER_VERSION,
    Wavelets,
)

TENSOR_NAMES = [
    f"wavelet_{name}" for name in (*BlockEntries._fields, "frequency", "level")
]
_GRAPH_NAMES = "edge_index", "edge_weight", "weight"
_VERSIONS = str(PAPER_VERSION), str(MULTIRESOLUTION_VERSION)
_HINT = "apply MMFWavelets after every step that changes the nodes, edges or weights"


def read_data_edges(data: Data, weight: WeightKey) -> Edges:
    """Read the graph of ``data``, which needs no adjacency if it has a basis."""
    _validate_data(data)
    keys = set(data.keys())
    if "wavelet_header" in keys and keys.isdisjoint({"edge_index", "adj_t", "adj"}):
        data = copy.copy(data)
        data.edge_index = torch.empty(2, 0, dtype=torch.long)
    return read_graph(data, weight, "data", with_edge_attr=False)


def choose_stored_key(data: Data, weight: WeightKey) -> str | None:
    """Return ``wavelet_key``: ``None`` if it can be omitted, or "" for no weights."""
    key = get_weight_key(data, weight)
    # A batch keeps an attribute that it was collated with, or it cannot be separated.
    is_required = isinstance(data, Batch) and "wavelet_key" in data
    is_implied = weight is None and key == _get_implied_key(data)
    if is_implied and not is_required:
        return None
    return key or ""


def build_attributes(
    edges: Edges, graph: UndirectedGraph, wavelets: Wavelets
) -> dict[str, Tensor | str]:
    """Return the attributes of one graph's basis, except ``wavelet_key``."""
    blocks, frequency, level, version = wavelets
    entries = BlockEntries.from_blocks(blocks)
    # PyG treats a tensor of length num_nodes or num_edges as a node or edge attribute.
    size = graph.num_nodes
    counts = 0, edges.edge_index.size(1), 2 * len(graph.weight)
    while size and any(len(entries.weight) in (n, n + size) for n in counts):
        entries = entries.append_identity()
    bounds = entries.get_bounds(size)
    (graph_checksum,) = compute_graph_checksums(graph, (frequency, level), bounds)
    (entry_checksum,) = entries.compute_checksums(bounds)
    # The header is a string, which PyG never treats as a node or edge attribute.
    header = f"{version} {size} {len(entries.weight)} {graph_checksum} {entry_checksum}"
    tensors = {
        name: torch.from_numpy(array).to(edges.edge_index.device)
        for name, array in zip(TENSOR_NAMES, [*entries, frequency, level], strict=True)
    }
    return {**tensors, "wavelet_header": header}


def read_attributes(data: Data) -> WaveletAxis:
    """Return the validated basis of a graph or of a batch, on the CPU."""
    _validate_data(data)
    if "wavelet_header" not in data:
        raise ValueError(
            "data has no wavelet basis; add one with data = MMFWavelets()(data), or "
            "give MMFWavelets to the dataset as its pre_transform"
        )
    key = _get_implied_key(data)
    if "wavelet_key" in data and (keys := _flatten_strings(data.wavelet_key)):
        key = keys[0] or False
    data = _copy_to_host(data, [*TENSOR_NAMES, *_GRAPH_NAMES, key])
    edges = read_data_edges(data, key)
    version, bounds, expected = _parse_headers(data.wavelet_header, edges.num_nodes)
    entries, frequency, level = read_tensors(data.to_dict(), *bounds[:, -1])
    graph = symmetrize_edges(edges)
    is_stale = compute_graph_checksums(graph, (frequency, level), bounds) != expected[0]
    if is_stale.any():
        prefix = f"graph {is_stale.argmax()} of " * (len(is_stale) > 1)
        raise ValueError(
            f"the wavelet basis of {prefix}data is stale: the edges, the weights or "
            f"the order of nodes have changed since it was fitted; {_HINT}"
        )
    checksums = entries.compute_checksums(bounds)
    if (checksums != expected[1]).any():
        raise_corrupted("wavelet_index, wavelet_weight or wavelet_stage has changed")
    wavelets = Wavelets(entries.to_blocks(bounds), frequency, level, version)
    return WaveletAxis.from_wavelets(wavelets, combine_checksums(checksums), graph)


def build_axis(wavelets: Wavelets, graph: UndirectedGraph) -> WaveletAxis:
    """Return the axis that :func:`read_attributes` would read for these wavelets."""
    entries = BlockEntries.from_blocks(wavelets.blocks)
    checksums = entries.compute_checksums(entries.get_bounds(graph.num_nodes))
    return WaveletAxis.from_wavelets(wavelets, combine_checksums(checksums), graph)


def combine_checksums(checksums: ndarray) -> int:
    return zlib.crc32(checksums.astype("<i8"))


def _copy_to_host(data: Data, names: list[WeightKey]) -> Data:
    """Transfer these attributes as one buffer, since each transfer waits for a GPU."""
    tensors = {
        name: value
        for name, value in data.to_dict().items()
        if name in names and type(value) is Tensor and value.layout == torch.strided
        if not value.is_cpu and value.numel()
    }
    if len({tensor.device for tensor in tensors.values()}) != 1:
        return data
    # In decreasing size of their elements, all tensors are aligned.
    items = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    parts = [t.detach().contiguous().view(-1).view(torch.uint8) for _, t in items]
    copies = torch.cat(parts).cpu().split([len(part) for part in parts])
    data = copy.copy(data)
    for (name, tensor), part in zip(items, copies, strict=True):
        data[name] = part.view(tensor.dtype).view(tensor.shape)
    return data


def _validate_data(data: object) -> None:
    if not isinstance(data, Data):
        raise TypeError(
            f"data must be a Data or a Batch of them, but is a {type(data).__name__}; "
            "convert a matrix or a networkx graph with ProductGraph(graph).to_data(), "
            "and a HeteroData with to_homogeneous()"
        )


def validate_version(version: str) -> None:
    if version not in _VERSIONS:
        raise ValueError(
            f"the wavelet basis has the format version {version!r}, but this release "
            f"reads {_VERSIONS}; upgrade torch_geometric_product, or apply MMFWavelets "
            "again"
        )


def _get_implied_key(data: Data) -> WeightKey:
    """Return the attribute that holds the weights if there is no ``wavelet_key``."""
    keys = data.keys()
    if "edge_index" not in keys and "adj_t" in keys:
        return "adj_t"
    return next((key for key in ("edge_weight", "weight") if key in keys), False)


@np.errstate(over="ignore")  # hashes wrap around, also under NUMBA_DISABLE_JIT
def compute_graph_checksums(
    graph: UndirectedGraph, node_values: tuple[ndarray, ndarray], bounds: ndarray
) -> ndarray:
    """Return for each graph a sum over its edges, frequencies and levels.

    The frequencies and levels detect an automorphism, which permutes only those.
    """
    frequency, level = node_values
    checksums = np.empty(bounds.shape[1] - 1, np.int64)
    edges = (graph.pairs, to_float32_bits(graph.weight))
    kernels.hash_graphs(edges, to_float32_bits(frequency), level, bounds[0], checksums)
    return checksums


def _parse_headers(value: object, num_nodes: int) -> tuple[int, ndarray, ndarray]:
    """Return the highest version, and the ``bounds`` and checksums of all graphs."""
    headers = _flatten_strings(value)
    fields = " ".join(headers).split()
    for version in set(fields[::5]):
        validate_version(version)
    try:
        table = np.array([*map(int, fields)], np.int64).reshape(len(headers), 5)
    except ValueError, OverflowError:
        raise_corrupted("wavelet_header does not hold five integers for each graph")
    bounds = np.zeros((2, len(table) + 1), np.int64)
    bounds[:, 1:] = table[:, 1:3].T.cumsum(1)
    if (bounds[:, 1:] < bounds[:, :-1]).any():
        raise_corrupted("wavelet_header holds a count that is out of range")
    if bounds[0, -1] != num_nodes:
        raise ValueError(
            f"the wavelet basis of data is stale: it was fitted to {bounds[0, -1]:,} "
            f"nodes, but data has {num_nodes:,}; {_HINT}"
        )
    return int(table[:, 0].max(initial=PAPER_VERSION)), bounds, table[:, 3:].T


def read_tensors(
    tensors: Mapping[str, object], num_nodes: int, num_entries: int
) -> tuple[BlockEntries, ndarray, ndarray]:
    """Return the entries, frequencies and levels, with validated shapes and dtypes."""
    weight = tensors.get("wavelet_weight")
    dtype = ops.get_accumulator_dtype(getattr(weight, "dtype", torch.float32))
    entries = BlockEntries(
        read_array(tensors, "wavelet_index", (2, num_entries), torch.int32),
        read_array(tensors, "wavelet_weight", (num_entries,), dtype),
        read_array(tensors, "wavelet_stage", (num_entries,), torch.int16),
    )
    frequency = read_array(tensors, "wavelet_frequency", (num_nodes,), dtype)
    level = read_array(tensors, "wavelet_level", (num_nodes,), torch.int32)
    return entries, frequency, level


def read_array(
    tensors: Mapping[str, object], name: str, shape: tuple[int, ...], dtype: torch.dtype
) -> ndarray:
    value = tensors.get(name)
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise_corrupted(f"{name} is missing, or is not a dense tensor")
    if value.shape != shape:
        expected = [*map(int, shape)]
        raise_corrupted(f"{name} has shape {list(value.shape)}, not {expected}")
    if value.dtype != dtype:
        if value.is_complex() or not value.to(dtype).to(value.dtype).equal(value):
            raise_corrupted(f"{name} holds {value.dtype} values that are not {dtype}")
        value = value.to(dtype)
    return to_array(value.cpu().contiguous())


def _flatten_strings(value: object) -> list[str]:
    """Return a graph's string, or those of a batch, which may be a batch of batches."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list | tuple):
        raise_corrupted("wavelet_header or wavelet_key is not a string")
    if set(map(type, value)) == {str}:
        return list(value)
    return [text for item in value for text in _flatten_strings(item)]
