"""The domain of the local shard of a ``DTensor``. Import it only for one."""

import functools
import math
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from torch_geometric_product import ops
from torch_geometric_product._compat import to_array
from torch_geometric_product.product._dtensor import (
    Split,
    check_same_checksum,
    distribute_like,
)
from torch_geometric_product.product.adjacency import Adjacency, SparseAdjacency
from torch_geometric_product.product.domains.base import (
    Domain,
    FiberFunction,
    SignalOrder,
)
from torch_geometric_product.product.domains.isotropic import build_kronecker_shift
from torch_geometric_product.product.normalization import Normalization
from torch_geometric_product.product.sharding import Sharding

_checked_bases: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class ShardedOrder(NamedTuple):
    """The ``SignalOrder`` of a ``DTensor``, whose canonical form is a local shard."""

    order: SignalOrder
    sharding: Sharding
    node_dim_count: int

    def count_node_dims(self, x: Tensor) -> int:
        return self.node_dim_count

    def to_canonical(self, x: Any) -> Tensor:
        local = x.to_local()
        if not self.sharding.splits:
            return self.order.to_canonical(local)
        start = -1 - self.node_dim_count
        return local.reshape(math.prod(local.shape[:start]), *local.shape[start:])

    def from_canonical(self, y: Tensor, like: Any) -> Tensor:
        local = like.to_local()
        if self.sharding.splits:
            y = y.reshape(*local.shape[:-1], y.size(-1))
        else:
            y = self.order.from_canonical(y, local)
        return distribute_like(y, like)

    def map_local(self, function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
        """Apply a function that changes only the channels to the local shard."""
        return distribute_like(function(x.to_local()), x)


def read_sharded_order(
    x: Any, order: Any, whole_graph_feature: str | None
) -> ShardedOrder:
    """Validate the placements of ``x``.

    ``whole_graph_feature`` names a feature of the call that cannot split a graph. If
    there is none, ``order`` is a ``NodeOrder``.
    """
    node_dim_count = order.count_node_dims(x)
    first_axis = x.dim() - 1 - node_dim_count
    splits: list[Split] = []
    sizes = list(x.shape)
    for mesh_dim, placement in enumerate(x.placements):
        if type(placement) is not Shard or placement.dim % x.dim() < first_axis:
            continue
        if whole_graph_feature:
            raise ValueError(
                f"x is sharded along its nodes, but {whole_graph_feature} needs whole "
                "graphs; shard x along a batch dimension"
            )
        is_permuted = order.position is not None and order.is_flat(x)
        if node_dim_count < len(order.shape) or is_permuted:
            raise ValueError(
                f"x is flat and sharded along its nodes; pass it as [..., "
                f"{', '.join(map(str, order.shape))}, channels], sharded along one axis"
            )
        dim = placement.dim % x.dim()
        group = x.device_mesh.get_group(mesh_dim)
        mesh = DeviceMesh.from_group(group, x.device_mesh.device_type)
        splits.append(Split(mesh, 1 + dim - first_axis, sizes[dim]))
        sizes[dim] = splits[-1].get_range()[1]
    local_shape = list(x.to_local().shape)
    if local_shape[first_axis:] != sizes[first_axis:]:
        raise ValueError(
            f"x has shape {list(x.shape)}, so this process's shard must end in "
            f"{sizes[first_axis:]}, but it is {local_shape}; split x as torch.chunk "
            "does"
        )
    return ShardedOrder(order, Sharding(tuple(splits)), node_dim_count)


class ShardedDomain(Domain):
    """Wraps a domain, and makes an axis whole wherever something acts along it.

    Args:
        domain: The domain of the whole signal.
        x: The signal.
        has_off_axis: Whether the layer uses the off-axis edges.
    """

    def __init__(self, domain: Domain, x: DTensor, has_off_axis: bool) -> None:
        whole_graph_feature = domain.whole_graph_feature
        if has_off_axis:
            whole_graph_feature = "a layer with off-axis edges"
        self.domain = domain
        self.num_factors = domain.num_factors
        self.names = domain.names
        self.order = order = read_sharded_order(x, domain.order, whole_graph_feature)
        self.sharding = order.sharding
        for axis in range(domain.num_factors):
            _check_adjacency(domain.get_adjacency(axis), x, axis)

    def get_adjacency(self, axis: int) -> Adjacency:
        return self.domain.get_adjacency(axis)

    def to_shift(self, matrix: ops.Matrix, axis: int) -> ops.Shift:
        return self._make_local(self.domain.to_shift(matrix, axis))

    def get_shift(
        self, axis: int, normalization: Normalization, x: Tensor, *, dilation: int = 1
    ) -> ops.Shift:
        shift = self.domain.get_shift(axis, normalization, x, dilation=dilation)
        return self._make_local(shift)

    def get_isotropic_shift(
        self, normalization: Normalization, x: Tensor, *, dilation: int = 1
    ) -> ops.Shift:
        if not self.sharding.splits:
            return self.domain.get_isotropic_shift(normalization, x, dilation=dilation)
        slices = [self.sharding.get_slice(1 + i) for i in range(self.num_factors)]
        shift = build_kronecker_shift(self, normalization, x, local_nodes=slices)
        return shift.repeat(dilation)

    def map_fibers(self, function: FiberFunction, x: Tensor, axis: int) -> Tensor:
        return self.sharding.map_fibers(
            lambda z, _: self.domain.map_fibers(function, z, axis), x, 1 + axis
        )

    def _make_local(self, shift: ops.Shift) -> ops.Shift:
        if not self.sharding.is_split(shift.dim):
            return shift
        multiply = functools.partial(
            self.sharding.map_fibers, lambda z, _: shift.multiply(z), dim=shift.dim
        )
        return shift._replace(operator=multiply)


def check_same_basis(basis: Any, x: Any) -> None:
    """Check once that all processes hold the same spectral basis."""
    key = x.device_mesh, basis.checksum
    if _checked_bases.get(basis) != key:
        check_same_checksum(basis.checksum, x, "basis")
        _checked_bases[basis] = key


def _check_adjacency(adjacency: Adjacency, x: DTensor, axis: int) -> None:
    """Check, once for a constant factor, that all processes hold the same one."""
    if adjacency.batch_shape:
        raise ValueError(
            "x is a DTensor, but a factor has a matrix for each sample; call the layer "
            "on x.to_local(), with the matrices of the local samples"
        )
    cache = adjacency.cache
    tensors = [torch.tensor([adjacency.num_nodes]), adjacency.weight]
    if isinstance(adjacency, SparseAdjacency):
        cache = adjacency.pattern.cache  # it persists even if the weights are learnable
        tensors += [adjacency.pattern.index, adjacency.attr]
    elif not cache.is_persistent:  # a learnable matrix is broadcast
        return

    def compare_checksums() -> None:
        checksum = 0
        for tensor in tensors:
            if tensor is not None and tensor.numel():
                data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
                checksum = zlib.crc32(to_array(data).data, checksum)
        check_same_checksum(checksum, x, f"the graph along axis {axis}")

    cache.get_or_compute(("checked", x.device_mesh), compare_checksums)
