"""Moves a signal between the shards of a ``DTensor``. Import it only for one."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard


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

    def redistribute(self, x: Tensor, target: Split) -> Tensor:
        """Return the local shard that has the split ``target`` instead of this one."""
        return _Redistribute.apply(x, self, target)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Split, target: Split) -> Tensor:
        ctx.splits = source, target

        def redistribute(part: Tensor) -> Tensor:
            shape = list(part.shape)
            shape[source.dim] = source.size
            whole = _build_dtensor(part, source.mesh, (Shard(source.dim),), shape=shape)
            return whole.redistribute(placements=[Shard(target.dim)]).to_local()

        if not x.is_cpu:
            return redistribute(x).contiguous()
        # On a CPU, DTensor gathers the whole tensor in each process, so it gets slices.
        shape = list(x.shape)
        shape[source.dim] = source.size
        shape[target.dim] = target.get_range()[1]
        y = x.new_empty(shape)
        count = 2 * source.mesh.size()
        for part, out in zip(x.chunk(count, -1), y.chunk(count, -1), strict=True):
            out.copy_(redistribute(part))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        source, target = ctx.splits
        return target.redistribute(grad, source), None, None


def distribute_like(y: Tensor, like: DTensor) -> DTensor:
    """Return the ``DTensor`` of local shards that differ from like's in channels."""
    shape = [*like.shape[:-1], y.size(-1)]
    return _build_dtensor(y, like.device_mesh, like.placements, shape=shape)


def check_same_checksum(checksum: int, x: DTensor, name: str) -> None:
    """Raise an error in all processes of x's mesh unless they agree on ``checksum``."""
    extremes = torch.tensor([checksum, -checksum], device=x.device)
    for group in x.device_mesh.get_all_groups():
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.sum() != 0:
        raise ValueError(
            f"x is a DTensor, but its processes hold different values of {name}; "
            "create it from the same data and seed in each process, or broadcast it"
        )


def _build_dtensor(
    local: Tensor,
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    *,
    shape: list[int],
) -> DTensor:
    meta = torch.empty(shape, device="meta")
    return DTensor.from_local(
        local.contiguous(), mesh, placements, shape=meta.shape, stride=meta.stride()
    )
