"""Runs a layer on the local shard of a ``DTensor``.

The channel projection, and products along axes that a process holds whole, are local.
For a sharded axis, the signal is redistributed to another dimension and back, as in a
distributed FFT.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn import Module, ModuleList

from torch_geometric_product._compat import get_tensor_dicts
from torch_geometric_product._graph_io import is_learnable
from torch_geometric_product.nn._base import is_graph_norm, is_lazy
from torch_geometric_product.product import Factor
from torch_geometric_product.product.near import SubsetOrder
from torch_geometric_product.product.node_order import NodeOrder

_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)


class Split(NamedTuple):
    """The processes of a 1D ``mesh`` share ``size`` entries of dimension ``dim``."""

    mesh: DeviceMesh
    dim: int
    size: int

    def get_range(self) -> tuple[int, int]:
        """Return the start and the length of the local entries, as ``Shard`` does."""
        step = math.ceil(self.size / self.mesh.size())
        start = min(step * self.mesh.get_local_rank(), self.size)
        return start, min(step, self.size - start)


class Sharding(NamedTuple):
    """The splits of a canonical signal ``[batch, n₁, …, nₚ, C]``, outermost first."""

    splits: tuple[Split, ...] = ()

    def is_split(self, dim: int) -> bool:
        return any(split.dim == dim for split in self.splits)

    def get_slice(self, dim: int) -> slice:
        """Return the local entries of an axis, among all of its entries."""
        start, stop = 0, None
        for split in self.splits:
            if split.dim == dim:
                offset, length = split.get_range()
                start, stop = start + offset, start + offset + length
        return slice(start, stop)

    def map_fibers(
        self, function: Callable[[Tensor, Sharding], Tensor], x: Tensor, dim: int
    ) -> Tensor:
        """Apply ``function`` to a shard that is whole along ``dim``, and its sharding.

        The function may change only the number of channels. The result is sharded as
        the local signal ``x`` is.
        """
        if not self.is_split(dim):
            return function(x, self)
        *_, split = (split for split in self.splits if split.dim == dim)
        # All processes must choose the same dimension, so they compare global sizes.
        sizes = dict(enumerate(x.shape[:-1]))
        sizes |= {s.dim: s.size for s in reversed(self.splits)}
        other = max((d for d in sizes if d != dim), key=sizes.__getitem__)
        moved = Split(split.mesh, other, x.size(other))
        inner = Sharding((*(s for s in self.splits if s is not split), moved))
        y = inner.map_fibers(function, _MoveSplit.apply(x, split, moved), dim)
        return _MoveSplit.apply(y, moved, split)


class _MoveSplit(torch.autograd.Function):
    """Takes a local shard, the split that it has, and the one to replace it with."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Split, target: Split) -> Tensor:
        ctx.splits = source, target

        def redistribute(part: Tensor) -> Tensor:
            shape = list(part.shape)
            shape[source.dim] = source.size
            whole = _build_dtensor(part, source.mesh, (Shard(source.dim),), shape)
            return whole.redistribute(placements=[Shard(target.dim)]).to_local()

        if not x.is_cpu:
            return redistribute(x).contiguous()
        # On a CPU, DTensor gathers the whole tensor in each process, so it gets slices.
        shape, count = list(x.shape), 2 * source.mesh.size()
        shape[source.dim], shape[target.dim] = source.size, target.get_range()[1]
        y = x.new_empty(shape)
        for part, out in zip(x.chunk(count, -1), y.chunk(count, -1), strict=True):
            out.copy_(redistribute(part))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        source, target = ctx.splits
        return _MoveSplit.apply(grad, target, source), None, None


def _build_dtensor(
    local: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], shape: list[int]
) -> DTensor:
    meta = torch.empty(shape, device="meta")
    return DTensor.from_local(
        local.contiguous(), mesh, placements, shape=meta.shape, stride=meta.stride()
    )


class ShardedOrder(NamedTuple):
    """Like ``NodeOrder``, for a ``DTensor``. The canonical form is a local shard."""

    order: NodeOrder | SubsetOrder
    sharding: Sharding

    @property
    def shape(self) -> tuple[int, ...]:
        return self.order.shape

    def to_canonical(self, x: Any) -> Tensor:
        local = x.to_local()
        if not self.sharding.splits:
            return self.order.to_canonical(local)
        start = -1 - len(self.shape)
        return local.reshape(math.prod(local.shape[:start]), *local.shape[start:])

    def from_canonical(self, y: Tensor, like: Any) -> Tensor:
        local = like.to_local()
        if self.sharding.splits:
            y = y.reshape(*local.shape[:-1], y.size(-1))
        else:
            y = self.order.from_canonical(y, local)
        return distribute_like(y, like)


def distribute_like(y: Tensor, like: DTensor) -> DTensor:
    """Return the ``DTensor`` of local shards that differ from like's in channels."""
    shape = [*like.shape[:-1], y.size(-1)]
    return _build_dtensor(y, like.device_mesh, like.placements, shape)


def read_sharded_order(
    x: DTensor, order: NodeOrder | SubsetOrder, whole_graph_feature: str | None = None
) -> ShardedOrder:
    """Validate the placements of ``x``.

    ``whole_graph_feature`` names a feature of the call that cannot split a graph.
    """
    is_flat, mesh = order.is_flat(x), x.device_mesh
    shape = order.grid_shape if isinstance(order, SubsetOrder) else order.shape
    is_grid = tuple(x.shape[-1 - len(shape) : -1]) == shape and (
        not is_flat or order.position is None
    )
    first_axis = x.dim() - 1 - (len(shape) if is_grid else 1)
    splits: list[Split] = []
    sizes = list(x.shape)
    for mesh_dim, placement in enumerate(x.placements):
        if type(placement) is not Shard or placement.dim % x.dim() < first_axis:
            continue
        dim = placement.dim % x.dim()
        if whole_graph_feature:
            raise ValueError(
                f"x is sharded along its nodes, but {whole_graph_feature} needs whole "
                "graphs; shard x along a batch dimension"
            )
        if not is_grid:
            raise ValueError(
                f"x is flat and sharded along its nodes; pass it as [..., "
                f"{', '.join(map(str, shape))}, channels], sharded along one axis"
            )
        group = DeviceMesh.from_group(mesh.get_group(mesh_dim), mesh.device_type)
        splits.append(Split(group, 1 + dim - first_axis, sizes[dim]))
        sizes[dim] = splits[-1].get_range()[1]
    local_shape = list(x.to_local().shape)
    if local_shape[first_axis:] != sizes[first_axis:]:
        raise ValueError(
            f"x has shape {list(x.shape)}, so this process's shard must end in "
            f"{sizes[first_axis:]}, but it is {local_shape}; split x as torch.chunk "
            "does"
        )
    return ShardedOrder(order, Sharding(tuple(splits)))


def accept_dtensor[F: Callable[..., Tensor]](forward: F) -> F:
    """Give a layer's ``forward`` local copies of its parameters if x is a ``DTensor``.

    This covers the graph's parameters and the other arguments too. The gradient of each
    copy is summed over the processes.
    """

    @functools.wraps(forward)
    def wrapper(layer: Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if type(x) is DTensor:
            return _run_with_local_copies(forward, layer, x, args, kwargs)
        return forward(layer, x, *args, **kwargs)

    return wrapper  # type: ignore[return-value]


@torch.compiler.disable
def _run_with_local_copies(
    forward: Callable[..., Tensor],
    layer: Module,
    x: DTensor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor:
    _validate_call(layer, x)
    values = layer, *args, *kwargs.values()
    modules = list(ModuleList(v for v in values if isinstance(v, Module)).modules())
    states = [state for module in modules for state in get_tensor_dicts(module)]
    # A factor's weights may be computed from parameters.
    states += [vars(module) for module in modules if isinstance(module, Factor)]
    states += [positional := dict(enumerate(args)), kwargs]
    originals = [
        {k: v for k, v in state.items() if is_learnable(v)} for state in states
    ]
    try:
        for state, tensors in zip(states, originals, strict=True):
            state.update({key: _copy_local(v, x) for key, v in tensors.items()})
        return forward(layer, x, *positional.values(), **kwargs)
    finally:
        for state, tensors in zip(states, originals, strict=True):
            state.update(tensors)


def _copy_local(tensor: Tensor, x: DTensor) -> Tensor:
    """A plain tensor takes the first process's values, as in ``distribute_module``."""
    mesh, replicas = x.device_mesh, [Replicate()] * x.device_mesh.ndim
    if tensor.layout != torch.strided:
        raise ValueError(
            "x is a DTensor, but a learnable tensor is sparse; create the Factor from "
            "edge_index and a dense edge_weight"
        )
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor.clone(), mesh, replicas, run_check=True)
    gradients = [p if p.is_replicate() else Partial() for p in x.placements]
    return tensor.redistribute(mesh, replicas).to_local(grad_placements=gradients)


def _validate_call(layer: Module, x: DTensor) -> None:
    for placement in x.placements:
        if not placement.is_replicate() and (
            type(placement) is not Shard or placement.dim in (-1, x.dim() - 1)
        ):
            raise ValueError(
                f"x has the placement {placement!r}, but must be replicated or sharded "
                "along a batch dimension or a factor's axis; call x.redistribute"
            )
    if any(map(is_lazy, layer.parameters())):
        raise ValueError(
            "x is a DTensor, but the layer has lazy parameters; pass in_channels"
        )
    act = getattr(layer, "act", None)
    act_modules = set(act.modules()) if isinstance(act, Module) else set()
    for module in layer.modules():
        uses_batch_statistics = isinstance(module, _BATCH_NORMS) and (
            module.training or not module.track_running_stats
        )
        if uses_batch_statistics or (module in act_modules and is_graph_norm(module)):
            raise ValueError(
                f"x is a DTensor, but the layer has a {type(module).__name__}, which "
                "would see only one shard; use torch.nn.LayerNorm or SyncBatchNorm"
            )
