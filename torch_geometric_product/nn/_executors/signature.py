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
from torch_geometric_product.nn._norms import is_graph_norm

FILTER_CONVS = (pyg.GCNConv, pyg.SAGEConv, pyg.GraphConv, pyg.ChebConv)
LINEAR_TYPES = (pyg.Linear, torch.nn.Linear)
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
_IMPLICIT_REQUIREMENTS = {  # which no signature shows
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
    inner_convs = _iterate_inner_convs(conv)
    if isinstance(conv, BasicGNN):
        inner_convs = iter(conv.convs)
    inner = [_read_signature(inner_conv) for inner_conv in inner_convs]
    edge_channels = None
    if has_kwargs and not inner:  # it reads them itself
        accepted |= {"edge_weight", "edge_attr"}
    for signature in inner if has_kwargs else ():
        accepted |= set(signature.accepted)
        required |= set(signature.required)
        edge_channels = edge_channels or signature.edge_channels
    if isinstance(conv, pyg.GENConv) and not hasattr(conv, "lin_edge"):
        edge_channels = conv.out_channels
    ignored = _list_ignored_arguments(conv, inner)
    accepted -= ignored
    if isinstance(conv, _NEED_EDGE_ATTR) and "edge_attr" not in ignored:
        required |= {"edge_attr"}
    required |= _list_implicit_requirements(conv)
    mixes_graphs = _mixes_graphs(conv, inner, passes_batch="batch" in accepted)
    return ConvSignature(tuple(accepted), tuple(required), edge_channels, mixes_graphs)


def _list_ignored_arguments(conv: Any, inner: list[ConvSignature]) -> set[str]:
    """Return the arguments that the conv takes only for options that are not in use."""
    ignored = set()
    channels_name = "edge_dim"
    for kind, name in _EDGE_CHANNELS.items():
        if isinstance(conv, kind):
            channels_name = name
    if not getattr(conv, channels_name, True):
        ignored.add("edge_attr")
    if isinstance(conv, BasicGNN) and all("edge_attr" not in s.accepted for s in inner):
        ignored.add("edge_attr")
    if isinstance(conv, pyg.ChebConv) or not getattr(conv, "supports_norm_batch", True):
        ignored.add("batch")
    return ignored


def _list_implicit_requirements(conv: Module) -> set[str]:
    if isinstance(conv, pyg.FiLMConv) and conv.num_relations > 1:
        return {"edge_type"}
    return {
        name for kind, name in _IMPLICIT_REQUIREMENTS.items() if isinstance(conv, kind)
    }


def _mixes_graphs(conv: Module, inner: list[ConvSignature], passes_batch: bool) -> bool:
    withholds_batch = isinstance(conv, pyg.GPSConv) or not passes_batch
    for signature in inner:
        if signature.mixes_graphs or (
            withholds_batch and "batch" in signature.accepted
        ):
            return True
    takes_batch = "batch" in _read_parameters(conv)[0]
    return not takes_batch and any(map(is_graph_norm, _iterate_own_modules(conv)))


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
        if _is_conv(child):
            yield child
        else:
            yield from _iterate_inner_convs(child)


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
    if kind in (pyg.GINConv, pyg.GINEConv):
        return None, _infer_out_channels(conv.nn)
    if kind not in FILTER_CONVS + ATTENTION_CONVS:
        return None, None
    out_channels = conv.out_channels
    if kind in ATTENTION_CONVS and conv.concat:
        out_channels *= conv.heads
    in_channels = conv.in_channels
    if not isinstance(in_channels, int):  # those of the sources and of the targets
        in_channels = in_channels[0]
    if in_channels <= 0:
        return None, out_channels
    return in_channels, out_channels


def _infer_out_channels(module: Any) -> int | None:
    if type(module) is torch.nn.Linear:
        return module.out_features
    if type(module) in (pyg.MLP, pyg.Linear):
        return module.out_channels
    if type(module) is torch.nn.Sequential:
        for layer in reversed(module):
            family = type(layer).__module__.removeprefix("torch.nn.modules.")
            if family not in _SHAPE_PRESERVING or type(layer) is torch.nn.GLU:
                return _infer_out_channels(layer)
    return None


def check_same_channels(out_channels: list[int]) -> None:
    if out_channels[1:] != out_channels[:-1]:
        raise ValueError(
            f"order='sum' adds the outputs of convs, but they have {out_channels} "
            "channels; give them all the same out_channels"
        )
