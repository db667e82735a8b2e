"""Runs a layer on local copies of its parameters. Import it only for a ``DTensor``."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import Module, ModuleList
from torch.nn.parameter import is_lazy

from torch_geometric_product._compat import get_tensor_dicts
from torch_geometric_product._graph_io import is_learnable
from torch_geometric_product.nn._norms import BATCH_NORMS, is_graph_norm
from torch_geometric_product.product import Factor


@torch.compiler.disable
def run_with_local_copies(
    forward: Callable[..., Tensor], layer: Module, x: DTensor, *args: Any, **kwargs: Any
) -> Tensor:
    """This covers the graph's parameters and the other arguments too.

    The gradient of each copy is summed over the processes.
    """
    _validate_call(layer, x)
    values = layer, *args, *kwargs.values()
    modules = list(ModuleList(v for v in values if isinstance(v, Module)).modules())
    factors = [module for module in modules if isinstance(module, Factor)]
    modules += [
        source for factor in factors for source in factor._list_source_factors()
    ]
    modules = list(dict.fromkeys(modules))
    positional = dict(enumerate(args))
    states: list[dict[Any, Any]] = [positional, kwargs]
    for module in modules:
        states += get_tensor_dicts(module)
        if isinstance(module, Factor):  # its weights may be computed from parameters
            states.append(vars(module))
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
    mesh = x.device_mesh
    replicas = [Replicate()] * mesh.ndim
    if tensor.layout != torch.strided:
        raise ValueError(
            "x is a DTensor, but a learnable tensor is sparse; create the Factor from "
            "edge_index and a dense edge_weight"
        )
    if not isinstance(tensor, DTensor):
        # from_local's run_check would also communicate on the default group.
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        for group in mesh.get_all_groups():
            dist.broadcast(tensor.detach(), group=group, group_src=0)
        tensor = DTensor.from_local(tensor, mesh, replicas, run_check=False)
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
        uses_batch_statistics = isinstance(module, BATCH_NORMS) and (
            module.training or not module.track_running_stats
        )
        if uses_batch_statistics or (module in act_modules and is_graph_norm(module)):
            raise ValueError(
                f"x is a DTensor, but the layer has a {type(module).__name__}, which "
                "would see only one shard; use torch.nn.LayerNorm or SyncBatchNorm"
            )
