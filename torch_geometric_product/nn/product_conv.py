"""One PyG conv for each factor of a product."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList
from torch.utils.hooks import RemovableHandle
from torch_geometric.nn.inits import reset
from torch_geometric.nn.resolver import activation_resolver
from torch_geometric.typing import Adj

from torch_geometric_product._compat import get_edge_mask
from torch_geometric_product._validation import (
    MAX_DEPTH,
    validate_choice,
    validate_indices,
    validate_integer,
    validate_signal,
)
from torch_geometric_product.nn._base import (
    SUPPORTED_EXPLAINERS,
    Layer,
    check_dtype_and_device,
)
from torch_geometric_product.nn._executors import (
    Step,
    apply_factor_convs,
    check_channels,
)
from torch_geometric_product.nn._executors.linear import check_same_channels
from torch_geometric_product.nn._executors.signature import (
    infer_channels,
    read_signature,
)
from torch_geometric_product.nn._ordering import (
    AxisSequence,
    list_sequences,
    validate_sequences,
)
from torch_geometric_product.nn.axis_module import AxisModule
from torch_geometric_product.product import ProductGraph
from torch_geometric_product.product.domains.edge_index import SignalLayout, read_layout
from torch_geometric_product.product.domains.sharded import accept_dtensor

type Entry = Module | Sequence[Module] | None

_OFF_AXIS = -1  # in sequences
_ELEMENTWISE = (torch.nn.ReLU, torch.nn.GELU, torch.nn.SiLU, torch.nn.Tanh)


class ProductConv(Layer):
    r"""Runs one PyG conv along each factor of a product, and combines the results.

    With :math:`f_i` for conv :math:`i` along factor :math:`i`, two factors and
    ``depth=2``, the orderings are:

    - ``"sum"``: :math:`\mathbf{x} \leftarrow f_1(\mathbf{x}) + f_2(\mathbf{x})`, twice.
    - ``"composition"``: :math:`f_1, f_2, f_1, f_2` in turn.
    - ``"tree"``: every sequence that uses each factor ``depth`` times (1122, 1212, …,
      2211, first applied on the left), concatenated along the channels. Shared
      prefixes are computed once.

    Along a factor, a conv computes what it would on each copy of that factor alone. It
    receives the factor's self loops, and ``edge_weight``, ``edge_attr``, ``batch`` and
    ``lambda_max`` if it takes them.
    ``GCNConv``, ``SAGEConv``, ``GINConv``, ``GraphConv`` and ``ChebConv`` run without
    the product's edges; all others run on copies of their factor's edges.

    Args:
        convs: One entry for each factor, in a list or in a dict by the factor's name.
            An entry is a conv, which every step reuses, or a list of ``depth`` convs.
            An :class:`AxisModule` may stand for a conv, and ``None`` skips the factor.
            The ``edge_index`` call needs a list, in the order of ``node_coord``.
        order: ``"sum"``, ``"composition"`` or ``"tree"``.
        depth: How often each factor is used.
        act: The activation between steps, which is not applied after the last: a name,
            a module or ``None``.
        sequences: The tree's sequences to keep, in output order. Each is a list of
            axes, from 0, or of names.
        off_axis_conv: An entry like those of ``convs``, for the edges that change
            several coordinates, which are otherwise an error. It is one more summand
            of each step of ``"sum"``, follows the factors in each round of
            ``"composition"``, and is alone in one more, last sequence of ``"tree"``.

    Attributes:
        out_channels: The size of each output row. If it cannot be inferred from the
            convs, it is ``None`` until the first call.

    Shapes:
        As for :class:`AnisotropicConv`.

    Example:
        >>> from torch_geometric.nn import GCNConv, SAGEConv
        >>> conv = ProductConv([GCNConv(8, 8), SAGEConv(8, 8)], "tree", depth=2)
        >>> conv(torch.randn(5, 7, 8), ProductGraph.grid(5, 7)).shape
        torch.Size([5, 7, 48])
    """

    off_axis = False

    def __init__(
        self,
        convs: Sequence[Entry] | Mapping[str, Entry],
        order: str = "sum",
        depth: int = 1,
        act: str | Callable[[Tensor], Tensor] | None = "relu",
        *,
        sequences: Sequence[Sequence[int | str]] | None = None,
        off_axis_conv: Entry = None,
    ) -> None:
        super().__init__()
        self.order = validate_choice(order, "order", ("sum", "composition", "tree"))
        self.depth = validate_integer(depth, "depth", 1, MAX_DEPTH)
        self.act = activation_resolver(act) if isinstance(act, str) else act
        if not (self.act is None or callable(self.act)):
            raise TypeError(f"act must be a name, a module or None, but is {act!r}")
        self.names = tuple(convs) if isinstance(convs, Mapping | ModuleDict) else None
        if self.names is None and not isinstance(convs, list | tuple | ModuleList):
            raise TypeError(
                "convs must be a list or a dict with one conv for each factor, but is "
                f"a {type(convs).__name__}"
            )
        entries = [convs[key] for key in self.names or range(len(convs))]  # type: ignore[index]
        self.convs = ModuleList(map(self._read_entry, entries))  # type: ignore[arg-type]
        self.num_factors = validate_integer(len(entries), "the number of convs", 1)
        if all(entry is None for entry in entries):
            raise ValueError(
                "convs must hold at least one conv, but every entry is None"
            )
        self.sequences = self._read_sequences(sequences)
        if off_axis_conv is not None:
            self.off_axis_conv = self._read_entry(off_axis_conv)
            self._add_off_axis_steps()
        self.out_channels = self._infer_out_channels()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        reset(self.convs)
        if self.off_axis:
            reset(self.off_axis_conv)
        reset(self.act)

    @accept_dtensor
    def forward(
        self,
        x: Tensor,
        edge_index: ProductGraph | Adj,
        edge_weight: Tensor | None = None,
        node_coord: Tensor | None = None,
        edge_attr: Tensor | None = None,
        *,
        batch: Tensor | None = None,
    ) -> Tensor:
        """Run the convs on a shared graph, or on an ``edge_index``.

        ``batch`` assigns the nodes of an ``edge_index`` to their graphs. Only convs
        that treat a graph as a unit, such as ``GPSConv``, need it.
        """
        x, mask = validate_signal(x, allow_dtensor=True), get_edge_mask(self)
        layout = read_layout(
            x,
            edge_index,
            edge_weight,
            node_coord,
            edge_attr,
            self.num_factors,
            mask,
            self.off_axis,
        )
        if batch is not None:
            layout = layout._replace(batch=_read_batch(batch, layout))
        seen_channels: dict[int, int] = {}
        act = self.act

        def apply_step(step: Step, z: Tensor) -> Tensor:
            check_channels(step, z.size(-1), seen_channels)
            try:
                return apply_factor_convs(step, layout, z)
            except RuntimeError:  # not checked first, as a conv may cast x itself
                for _, conv in step:
                    for weight in conv.parameters():
                        check_dtype_and_device(z, weight)
                raise

        def activate(z: Tensor) -> Tensor:
            if act is None or type(act) in _ELEMENTWISE:
                return z if act is None else act(z)
            return act(z.flatten(0, -2)).reshape(z.shape)  # on rows, as in a PyG model

        signal, names = layout.order.to_canonical(x), self._get_axis_names(layout)
        outputs = self._run_ordering(signal, apply_step, activate, names)
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
        self.__dict__["out_channels"] = y.size(-1)  # for users only: no call reads it
        return layout.order.from_canonical(y, x)

    def register_message_forward_hook(
        self, hook: Callable[..., Any]
    ) -> RemovableHandle:
        is_explainer = getattr(hook, "__module__", "").endswith("attention_explainer")
        if is_explainer and any(
            "GAT" in type(module).__name__ or hasattr(module, "_alpha")
            for module in self.modules()
        ):
            raise NotImplementedError(
                "AttentionExplainer needs every conv to run on all edges, but each "
                f"conv of a ProductConv runs on one factor's; {SUPPORTED_EXPLAINERS}"
            )
        return super().register_message_forward_hook(hook)

    def _run_ordering[T](
        self,
        x: T,
        apply_step: Callable[[Step, T], T],
        activate: Callable[[T], T],
        names: Sequence[str | None] | None,
    ) -> list[T]:
        """Return the outputs of the ordering, for signals or for channel counts."""
        entries = list(self.convs)
        if names is not None and self.names is not None:
            entries = [entries[self.names.index(name)] for name in names]

        if self.off_axis:  # it acts as one more axis
            entries.append(self.off_axis_conv)  # type: ignore[arg-type]

        def get_conv(axis: int, use: int) -> tuple[int, Module]:
            entry = entries[axis]
            return axis, entry[use] if isinstance(entry, ModuleList) else entry

        axes = [axis for axis, entry in enumerate(entries) if entry is not None]
        if self.order == "sum":
            for use in range(self.depth):
                x = apply_step(
                    [get_conv(axis, use) for axis in axes], activate(x) if use else x
                )
            return [x]
        # With named convs, integers count only the axes that have a conv.
        lookup: dict[object, int] = {_OFF_AXIS: self.num_factors}
        if names is not None:
            lookup |= dict(enumerate(axes)) | {name: i for i, name in enumerate(names)}
        outputs = []
        results: dict[tuple[int, ...], T] = {(): x}
        for sequence in self.sequences:
            path = tuple([lookup[k] if k in lookup else int(k) for k in sequence])
            for i, axis in enumerate(path):
                if path[: i + 1] not in results:
                    y = apply_step(
                        [get_conv(axis, path[:i].count(axis))], results[path[:i]]
                    )
                    results[path[: i + 1]] = y if i + 1 == len(path) else activate(y)
            outputs.append(results[path])
        return outputs

    def _get_axis_names(self, layout: SignalLayout) -> Sequence[str | None] | None:
        """Return the name of the conv on each axis, if the convs have names."""
        if self.names is None:
            return None
        if layout.graph is None:
            if len(self.names) > 1:
                raise ValueError(
                    f"convs are named {self.names}, but the columns of node_coord have "
                    "no names; list convs in the order of the axes"
                )
            return self.names
        names = layout.graph.names
        if set(names) != set(self.names):
            raise ValueError(
                f"convs are named {self.names}, but the graph's factors are named "
                f"{names}; use the same names, or pass convs as a list"
            )
        return names

    def _read_entry(self, entry: Entry) -> Module | None:
        if entry is None:
            return None
        is_per_step = isinstance(entry, list | tuple | ModuleList)
        convs = list(entry) if is_per_step else [entry]  # type: ignore[arg-type]
        if is_per_step and len(convs) != self.depth:
            raise ValueError(
                f"convs has a list of {len(convs)} convs for one factor, but depth is "
                f"{self.depth}; give one conv for each step, or one to reuse"
            )
        for conv in convs:
            if not isinstance(conv, Module):
                raise TypeError(f"convs must hold modules, but holds {conv!r}")
            if not isinstance(conv, AxisModule):
                read_signature(conv)
        return ModuleList(convs) if is_per_step else entry  # type: ignore[arg-type, return-value]

    def _read_sequences(
        self, sequences: Sequence[Sequence[int | str]] | None
    ) -> list[AxisSequence]:
        used = [i for i, entry in enumerate(self.convs) if entry is not None]
        axes = tuple(used if self.names is None else range(len(used)))
        if sequences is None:
            return list_sequences(self.order, axes, self.depth)
        if self.order != "tree":
            raise ValueError(
                f"sequences needs order='tree', but order is {self.order!r}"
            )
        if self.names is None:
            return validate_sequences(sequences, [axes], self.depth)
        names = tuple(self.names[i] for i in used)
        alphabets: list[AxisSequence] = (
            [names, axes] if len(used) == self.num_factors else [names]
        )
        return validate_sequences(sequences, alphabets, self.depth)

    def _add_off_axis_steps(self) -> None:
        self.off_axis = True
        if self.order == "tree":
            self.sequences.append((_OFF_AXIS,) * self.depth)
        elif self.order == "composition":
            axes = self.sequences[0][: len(self.sequences[0]) // self.depth]
            self.sequences = [(*axes, _OFF_AXIS) * self.depth]

    def _infer_out_channels(self) -> int | None:
        """Propagate the convs' declared channels, and reject any mismatch."""
        # The graph decides in which order named convs run, and here that matters.
        if self.names and self.order == "composition":
            last = [
                e[-1] if isinstance(e, ModuleList) else e
                for e in ([self.off_axis_conv] if self.off_axis else self.convs)
                if e is not None
            ]
            counts = {infer_channels(conv)[1] for conv in last}
            return counts.pop() if len(counts) == 1 else None
        seen_channels: dict[int, int] = {}

        def apply_step(step: Step, count: int | None) -> int | None:
            count = count or infer_channels(step[0][1])[0]
            if count is not None:
                check_channels(step, count, seen_channels)
            known = [
                n for _, conv in step if (n := infer_channels(conv)[1]) is not None
            ]
            check_same_channels(known)
            return known[0] if known else None

        outputs = self._run_ordering(None, apply_step, lambda count: count, self.names)
        return None if None in outputs else sum(filter(None, outputs))

    def __repr__(self) -> str:
        convs = [list(e) if isinstance(e, ModuleList) else e for e in self.convs]
        entries = dict(zip(self.names, convs, strict=True)) if self.names else convs
        options = f"order={self.order!r}, depth={self.depth}"
        if self.off_axis:
            options += f", off_axis_conv={self.off_axis_conv}"
        return f"{type(self).__name__}({entries}, {options})"


def _read_batch(batch: Tensor, layout: SignalLayout) -> Tensor:
    batch = validate_indices(batch, "batch")
    if layout.graph is not None or batch.shape != layout.order.shape:
        raise ValueError(
            "batch goes with an edge_index, and must have one entry for each node, but "
            f"has shape {list(batch.shape)}; pass data.batch, or leave batch out"
        )
    return batch
