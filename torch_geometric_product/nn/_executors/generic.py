"""Runs any conv along a factor, on a batch of copies of the factor's edges.

The result is that of the conv on each fiber alone, except that a ``BatchNorm`` sees the
rows of all fibers.
"""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import ChebConv

from torch_geometric_product import ops
from torch_geometric_product._compat import (
    is_exporting,
    is_unmodified,
    override_edge_mask,
)
from torch_geometric_product._graph_io import Edges
from torch_geometric_product._validation import validate_graph_size
from torch_geometric_product.nn._executors.base import Executor, LinearFilter
from torch_geometric_product.nn._executors.signature import (
    ConvSignature,
    read_signature,
)
from torch_geometric_product.nn._norms import BATCH_NORMS
from torch_geometric_product.product.adjacency import Adjacency
from torch_geometric_product.product.domains.base import Domain
from torch_geometric_product.product.edges import copy_edges
from torch_geometric_product.product.normalization import get_lambda_max


class GenericExecutor(Executor):
    """Calls the conv itself. Fused executors subclass it, and fall back on it."""

    def __init__(self, conv: Any) -> None:
        super().__init__(conv)
        self._signature = read_signature(conv)
        self._modules = list(conv.modules())

    @staticmethod
    def supports(conv: Module) -> bool:
        return True

    def get_signature(self) -> ConvSignature:
        """Return the signature, which is read again only if the conv was modified."""
        conv = self.conv
        is_cached = getattr(conv, "cached", False)
        if not is_cached and is_unmodified(conv) and self._has_same_modules():
            return self._signature
        return read_signature(conv)

    def run(self, domain: Domain, x: Tensor, axis: int) -> Tensor | LinearFilter:
        return domain.map_fibers(functools.partial(self.run_fibers, axis=axis), x, axis)

    def run_fibers(
        self, x: Tensor, adjacency: Adjacency, dim: int, *, axis: int
    ) -> Tensor:
        """Run the conv along dimension ``dim``, which holds whole fibers."""
        by_fiber = x.movedim(dim, -2)
        call = _FiberCall(self.conv, self.get_signature(), adjacency, axis)
        rows = call.run(by_fiber)
        y = rows.reshape(*by_fiber.shape[:-1], rows.size(-1))
        return y.movedim(-2, dim).contiguous()

    def _has_same_modules(self) -> bool:
        if torch.compiler.is_compiling():  # the signature is then read only once
            return False
        return list(self.conv.modules()) == self._modules


class _Graph(NamedTuple):
    """The input of one call of a conv.

    Attributes:
        mask: An ``Explainer``'s scale for each edge.
        fiber: The sorted fiber of each row.
    """

    rows: Tensor
    edges: Edges
    mask: Tensor | None = None
    fiber: Tensor | None = None


class _FiberCall(NamedTuple):
    """A conv along one axis."""

    conv: Module
    signature: ConvSignature
    adjacency: Adjacency
    axis: int

    @property
    def mixes_fibers(self) -> bool:
        """Whether one call on several fibers would share a statistic among them."""
        conv = self.conv
        if isinstance(conv, ChebConv) and conv.normalization is None:
            # Its default lambda_max depends on the degrees, which differ among fibers.
            return self.adjacency.label_fibers is not None
        return self.signature.mixes_graphs

    def run(self, x: Tensor) -> Tensor:
        """Return a row for each node of ``x [..., n, C]``."""
        edges = self.adjacency.get_edges()
        size = x.size(-2)
        copy_count = math.prod(x.shape[:-2])
        message_count = edges.edge_index.size(1) + size
        if not is_exporting():  # a limit would restrict its symbolic batch size
            validate_graph_size(
                copy_count * message_count,
                f"running {type(self.conv).__name__} on copies of factor {self.axis}",
                "use a smaller batch, or a conv that needs no copies, such as GCNConv",
            )
        rows = x.flatten(0, -2)
        mask = self.adjacency.mask
        if is_exporting() or copy_count != 1:
            edges = copy_edges(edges, copy_count, 1)
        if mask is not None:
            mask = mask.repeat(copy_count)
        if "batch" in self.signature.accepted or self.mixes_fibers:
            return self._run_with_fibers(_Graph(rows, edges, mask))
        return self._call_conv(_Graph(rows, edges, mask))

    def _run_with_fibers(self, graph: _Graph) -> Tensor:
        """Run a conv that treats graphs as units, with each fiber's rows together."""
        rows, edges, mask, _ = graph
        size = self.adjacency.num_nodes
        if size and not rows.size(0):  # PyG's graph-level modules need one graph
            rows = torch.nn.functional.pad(rows, (0, 0, 0, size))
            return self._run_with_fibers(_Graph(rows, self.adjacency.get_edges()))[:0]
        fiber = torch.arange(rows.size(0), device=rows.device) // size
        position = None
        if self.adjacency.label_fibers is not None:
            labels = self.adjacency.label_fibers().repeat(rows.size(0) // max(size, 1))
            keys = fiber * size + labels
            fiber, order = keys.unique(return_inverse=True)[1].sort(stable=True)
            position = order.argsort()
            rows = rows[order]
            edges = edges._replace(edge_index=position[edges.edge_index])
        if self.mixes_fibers and rows.size(0):
            y = self._run_each_fiber(_Graph(rows, edges, mask, fiber))
        else:
            y = self._call_conv(_Graph(rows, edges, mask, fiber))
        if position is None:
            return y
        return y[position]

    def _run_each_fiber(self, graph: _Graph) -> Tensor:
        rows, edges, mask, fiber = graph
        assert fiber is not None
        batch_norms = (*BATCH_NORMS, torch.nn.SyncBatchNorm)
        if any(isinstance(module, batch_norms) for module in self.conv.modules()):
            raise ValueError(
                f"{type(self.conv).__name__} has a BatchNorm, which must see all "
                "fibers, and a graph-level norm that is given no batch vector, which "
                "must see one; use only one of them, or a conv whose forward takes "
                "batch"
            )
        sizes = fiber.bincount().tolist()
        edge_fiber = fiber[edges.edge_index[1]]
        edge_counts = edge_fiber.bincount(minlength=len(sizes)).tolist()
        edge_ids = edge_fiber.argsort(stable=True).split(edge_counts)
        outputs = []
        start = 0
        for z, ids in zip(rows.split(sizes), edge_ids, strict=True):
            part = edges.select(ids)
            part = part._replace(edge_index=part.edge_index - start)
            single = _Graph(z, part, fiber=fiber.new_zeros(len(z)))
            if mask is not None:
                single = single._replace(mask=mask[ids])
            outputs.append(self._call_conv(single))
            start += len(z)
        return torch.cat(outputs)

    def _call_conv(self, graph: _Graph) -> Tensor:
        rows, edges, mask, _ = graph
        index = edges.edge_index
        context: Any = contextlib.nullcontext()
        if mask is not None:
            context = override_edge_mask(self.conv, mask, index[0] == index[1])
        with context:
            y = self.conv(rows, index, **self._select_arguments(graph))
        if not isinstance(y, Tensor) or y.dim() != 2 or y.size(0) != rows.size(0):
            actual = list(y.shape) if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise TypeError(
                f"{type(self.conv).__name__} must return one tensor [nodes, channels], "
                f"but returns {actual}; wrap it in a module that selects that tensor"
            )
        return y

    def _select_arguments(self, graph: _Graph) -> dict[str, Tensor | None]:
        accepted, required, _, _ = self.signature
        x, edges, _, fiber = graph
        arguments: dict[str, Tensor | None] = dict.fromkeys(required)
        weight = edges.edge_weight
        if weight is None and "edge_weight" in required:
            weight = x.new_ones(edges.edge_index.size(1))
        if weight is not None and "edge_weight" in accepted:
            dtype = x.dtype
            if not x.is_meta and torch.is_autocast_enabled(x.device.type):
                dtype = ops.get_accumulator_dtype(dtype)  # weights may not fit in half
            arguments["edge_weight"] = weight.to(dtype)
        if "edge_attr" in accepted:
            arguments |= self._select_features(edges.edge_attr, x)
        if fiber is not None and "batch" in accepted:
            arguments["batch"] = fiber
        if "lambda_max" in accepted and self.adjacency.lambda_max:
            lambda_max = get_lambda_max(self.adjacency)
            dtype = ops.get_accumulator_dtype(x.dtype)
            arguments["lambda_max"] = x.new_full((), lambda_max, dtype=dtype)  # type: ignore[arg-type]
        return arguments

    def _select_features(self, attr: Tensor | None, x: Tensor) -> dict[str, Tensor]:
        if attr is not None and self.signature.edge_channels in (None, attr.size(-1)):
            if attr.is_floating_point():
                attr = attr.to(x.dtype)
            return {"edge_attr": attr}
        if "edge_attr" in self.signature.required:
            raise ValueError(
                f"{type(self.conv).__name__} needs edge_attr, but factor {self.axis} "
                "has none; pass edge_attr to that Factor, or with the edge_index"
            )
        return {}
