"""Infers from a conv which arguments it takes, and its numbers of channels."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.cugraph.base import CuGraphModule
from torch_geometric.nn.models.basic_gnn import BasicGNN

from torch_geometric_product._compat import is_compiled_module
from torch_geometric_product.nn._base import is_graph_norm
from torch_geometric_product.nn._executors.linear import FILTER_CONVS, LINEAR_TYPES

ATTENTION_CONVS = (pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv)

_PROVIDED = frozenset(("edge_weight", "edge_attr", "batch", "lambda_max"))
# The attribute that is None or 0 if the conv was built without edge features.
_EDGE_CHANNELS = {pyg.CGConv: "dim", pyg.GeneralConv: "in_edge_channels"}
_NEED_EDGE_ATTR = (
    pyg.CGConv,
    pyg.GINEConv,
    pyg.GMMConv,
    pyg.NNConv,
    pyg.PDNConv,
    pyg.PNAConv,
    pyg.ResGatedGraphConv,
    pyg.SplineConv,
    pyg.TransformerConv,
)
_HIDDEN_NEEDS = {  # which no signature shows
    CuGraphModule: "an EdgeIndex",
    pyg.HeteroConv: "edge_index_dict",
    pyg.PANConv: "a second output",
    pyg.RGATConv: "edge_type",
    pyg.RGCNConv: "edge_type",
    pyg.WLConv: "integer labels",
}
_SHAPE_PRESERVING = ("activation", "batchnorm", "dropout", "normalization")


class ConvSignature(NamedTuple):
    """The arguments of a conv, among ``edge_weight``, ``edge_attr``, ``batch`` and
    ``lambda_max``.

    Attributes:
        edge_channels: If set, ``edge_attr`` is accepted only with this many channels.
        mixes_graphs: Whether the conv computes statistics of all its nodes, and cannot
            be told which of them form a graph.
    """

    accepted: tuple[str, ...]  # torch.compile cannot read a set here
    required: tuple[str, ...]
    edge_channels: int | None = None
    mixes_graphs: bool = False


@torch.compiler.assume_constant_result
def read_signature(conv: Module) -> ConvSignature:
    """Return the conv's signature, or raise an error that names what it lacks."""
    signature = _read_signature(conv)
    if "no edge_index" in signature.required:
        raise ValueError(
            f"{type(conv).__name__} takes no edge_index as its second argument; wrap "
            "it in AxisModule to run it on each fiber"
        )
    if missing := set(signature.required) - _PROVIDED:
        raise ValueError(
            f"{type(conv).__name__} needs {' and '.join(sorted(missing))}, but "
            "ProductConv passes only x, edge_index, edge_weight, edge_attr, batch and "
            "lambda_max; wrap it in a module that takes those"
        )
    return signature


def _read_signature(conv: Any) -> ConvSignature:
    if getattr(conv, "cached", False):
        raise ValueError(
            f"convs holds {conv} with cached=True, which would reuse one factor's or "
            "batch's edges for another; pass cached=False, as constant factors are "
            "cached anyway"
        )
    names, required, has_kwargs = _read_parameters(conv)
    accepted = names & _PROVIDED
    is_stack = isinstance(conv, BasicGNN)  # it passes edge_attr to each of its convs
    inner = [
        *map(_read_signature, conv.convs if is_stack else _iterate_inner_convs(conv))
    ]
    edge_channels = None
    if has_kwargs:  # it forwards them to its convs, or else reads them itself
        forwarded = (
            frozenset().union(*(s.accepted for s in inner))
            if inner
            else _PROVIDED - {"batch", "lambda_max"}
        )
        accepted |= forwarded
        required |= frozenset().union(*(s.required for s in inner))
        edge_channels = next((s.edge_channels for s in inner if s.edge_channels), None)

    channels_name = next(
        (n for kind, n in _EDGE_CHANNELS.items() if isinstance(conv, kind)), "edge_dim"
    )
    if not getattr(conv, channels_name, True) or (
        is_stack and not any("edge_attr" in s.accepted for s in inner)
    ):
        accepted -= {"edge_attr"}
    elif isinstance(conv, _NEED_EDGE_ATTR):
        required |= {"edge_attr"}
    if isinstance(conv, pyg.GENConv) and not hasattr(conv, "lin_edge"):
        edge_channels = conv.out_channels
    required |= {name for kind, name in _HIDDEN_NEEDS.items() if isinstance(conv, kind)}
    if isinstance(conv, pyg.FiLMConv) and conv.num_relations > 1:
        required |= {"edge_type"}

    # These two take batch for options that are not in use.
    if isinstance(conv, pyg.ChebConv) or not getattr(conv, "supports_norm_batch", True):
        accepted -= {"batch"}
    withholds_batch = isinstance(conv, pyg.GPSConv) or "batch" not in accepted
    mixes_graphs = any(
        s.mixes_graphs or (withholds_batch and "batch" in s.accepted) for s in inner
    )
    if "batch" not in names:
        mixes_graphs |= any(map(is_graph_norm, _iterate_own_modules(conv)))
    return ConvSignature(tuple(accepted), tuple(required), edge_channels, mixes_graphs)


def _read_parameters(conv: Module) -> tuple[frozenset[str], frozenset[str], bool]:
    """Return the names after ``x, edge_index``, the required ones, and whether
    there are ``**kwargs``."""
    if isinstance(conv, pyg.Sequential):
        names = frozenset(list(conv.signature.param_dict)[2:])
        return names, names, False
    if is_compiled_module(conv):
        return frozenset(), frozenset(), True
    return _read_function(
        getattr(conv.forward, "__func__", conv.forward), inspect.ismethod(conv.forward)
    )


@functools.lru_cache(256)
def _read_function(
    function: Callable[..., Any], is_method: bool
) -> tuple[frozenset[str], frozenset[str], bool]:
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())[is_method:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    has_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters)
    names = [p.name for p in named]
    required = {p.name for p in named[2:] if p.default is p.empty} - {"edge_index"}
    if "edge_index" in names[2:] or names[1:2] in (["pos"], ["edge_index_dict"]):
        required.add(names[1])
    elif names[1:2] == ["batch"] or (len(named) == len(parameters) and len(named) < 2):
        required.add("no edge_index")
    return frozenset(names[2:]), frozenset(required), has_kwargs


def _is_conv(module: Module) -> bool:
    if isinstance(
        module, pyg.MessagePassing | pyg.Sequential | pyg.DeepGCNLayer
    ) or is_compiled_module(module):
        return True
    code = getattr(module.forward, "__code__", None)
    return code is not None and "edge_index" in code.co_varnames[: code.co_argcount]


def _iterate_inner_convs(module: Module) -> Iterator[Module]:
    for child in module.children():
        yield from [child] if _is_conv(child) else _iterate_inner_convs(child)


def _iterate_own_modules(module: Module) -> Iterator[Module]:
    """Yield the submodules that are not part of an inner conv."""
    for child in module.children():
        if not _is_conv(child):
            yield child
            yield from _iterate_own_modules(child)


def infer_channels(conv: Any) -> tuple[int | None, int | None]:
    """Return a conv's input and output channels. ``None`` is lazy or unknown.

    Other types are not inferred, since many return a multiple of ``out_channels``.
    """
    kind = type(conv)
    if kind in FILTER_CONVS or kind in ATTENTION_CONVS:
        count = conv.in_channels
        count = count if isinstance(count, int) else count[0]
        heads = conv.heads if kind in ATTENTION_CONVS and conv.concat else 1
        return count if count > 0 else None, heads * conv.out_channels
    return None, _infer_out_channels(conv.nn) if kind in (
        pyg.GINConv,
        pyg.GINEConv,
    ) else None


def _infer_out_channels(module: Any) -> int | None:
    if type(module) in (pyg.MLP, *LINEAR_TYPES):
        return (
            module.out_features
            if type(module) is torch.nn.Linear
            else module.out_channels
        )
    for layer in reversed(module) if type(module) is torch.nn.Sequential else ():
        family = type(layer).__module__.removeprefix("torch.nn.modules.")
        if family not in _SHAPE_PRESERVING or type(layer) is torch.nn.GLU:
            return _infer_out_channels(layer)
    return None
