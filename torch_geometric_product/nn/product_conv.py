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

from torch_geometric_product._migrations.layers import migrate_product_conv
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._validation import validate_choice, validate_integer
from torch_geometric_product.nn._base import (
    SUPPORTED_EXPLAINERS,
    ProductLayer,
    accept_dtensor,
    check_dtype_and_device,
)
from torch_geometric_product.nn._executors import create_executor, sum_convs
from torch_geometric_product.nn._executors.base import Executor
from torch_geometric_product.nn._executors.signature import check_same_channels
from torch_geometric_product.nn._ordering import (
    OFF_AXIS,
    AxisSequence,
    Path,
    Step,
    list_sequence_paths,
    list_sequences,
    list_sum_paths,
    run_paths,
    validate_sequences,
)
from torch_geometric_product.product.domains.base import SharedGraph
from torch_geometric_product.product.node_order import validate_signal

type Entry = Module | Sequence[Module] | None
type _Names = Sequence[str | None] | None

MAX_DEPTH = 1_000
_ELEMENTWISE = (torch.nn.ReLU, torch.nn.GELU, torch.nn.SiLU, torch.nn.Tanh)


class ProductConv(Serializable, ProductLayer):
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
    The convs GCN, SAGE, GIN, GINE, Graph, Cheb, GAT, GATv2 and Transformer run without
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
        >>> from torch_geometric_product import ProductGraph
        >>> conv = ProductConv([GCNConv(8, 8), SAGEConv(8, 8)], "tree", depth=2)
        >>> conv(torch.randn(5, 7, 8), ProductGraph.grid(5, 7)).shape
        torch.Size([5, 7, 48])
    """

    _derived_names = ("_executors", "_paths")
    _migrate_state = staticmethod(migrate_product_conv)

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
        self.act = _read_activation(act)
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
        self.off_axis = off_axis_conv is not None
        if self.off_axis:
            self.off_axis_conv = self._read_entry(off_axis_conv)
            self._add_off_axis_steps()
        self._derive_attributes()
        self.out_channels = self._infer_out_channels()

    def _derive_attributes(self) -> None:
        self._executors = [
            [create_executor(conv) for conv in convs] for convs in self._list_convs()
        ]
        self._paths = self._list_paths(range(self.num_factors))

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
        edge_index: SharedGraph | Adj,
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
        x = validate_signal(x, allow_dtensor=True)
        domain = self._read_domain(
            x,
            edge_index,
            edge_weight=edge_weight,
            node_coord=node_coord,
            edge_attr=edge_attr,
            batch=batch,
        )
        executors = self._get_executors()
        paths = self._paths
        if self.names is not None:
            entry_ids = self._match_names(domain.names)
            executors = [executors[i] for i in entry_ids] + executors[len(entry_ids) :]
            paths = self._list_paths(entry_ids)
        seen_channels: dict[Module, int] = {}

        def apply_step(step: Step, z: Tensor) -> Tensor:
            selected = _select_executors(executors, step)
            _check_channels(selected, z.size(-1), seen_channels)
            try:
                return sum_convs(selected, domain, z)
            except RuntimeError:  # not checked first, as a conv may cast x itself
                for _, executor in selected:
                    for weight in executor.conv.parameters():
                        check_dtype_and_device(z, weight)
                raise

        signal = domain.to_canonical(x)
        y, *others = run_paths(
            paths, signal, apply_step=apply_step, activate=self._activate
        )
        if others:
            y = torch.cat([y, *others], dim=-1)
        # No call reads it, and a compiler must not record the assignment as an effect.
        self.__dict__["out_channels"] = y.size(-1)
        return domain.from_canonical(y, x)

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

    def _activate(self, x: Tensor) -> Tensor:
        if self.act is None:
            return x
        if type(self.act) in _ELEMENTWISE:
            return self.act(x)
        return self.act(x.flatten(0, -2)).reshape(x.shape)  # on rows, as in a PyG model

    def _list_convs(self) -> list[list[Module]]:
        """Return the convs of each entry, followed by the off-axis ones."""
        entries: list[Any] = list(self.convs)
        if self.off_axis:
            entries.append(self.off_axis_conv)
        return [_list_entry(entry) for entry in entries]

    def _get_executors(self) -> list[list[Executor]]:
        """Return the executors, which are chosen again if a conv was replaced."""
        convs = [conv for entry in self._list_convs() for conv in entry]
        known = [executor.conv for entry in self._executors for executor in entry]
        if convs != known:
            self._derive_attributes()
        return self._executors

    def _match_names(self, names: _Names) -> list[int]:
        """Return, for each axis of the graph, the index of the entry with its name."""
        assert self.names is not None
        if names is None:
            if len(self.names) > 1:
                raise ValueError(
                    f"convs are named {self.names}, but the columns of node_coord have "
                    "no names; list convs in the order of the axes"
                )
            return [0]
        if set(names) != set(self.names):
            raise ValueError(
                f"convs are named {self.names}, but the graph's factors are named "
                f"{names}; use the same names, or pass convs as a list"
            )
        return [self.names.index(name) for name in names]

    def _list_paths(self, entry_ids: Sequence[int]) -> list[Path]:
        """Return the steps of the ordering, given the entry that acts on each axis."""
        axes = [axis for axis, i in enumerate(entry_ids) if self._executors[i]]
        if self.order == "sum":
            off_axis = [self.num_factors] * self.off_axis
            return list_sum_paths(axes + off_axis, self.depth)
        axis_of: dict[int | str, int] = {OFF_AXIS: self.num_factors}
        if self.names is None:
            axis_of |= {axis: axis for axis in axes}
        else:  # integers count only the axes that have a conv
            axis_of |= dict(enumerate(axes))
            axis_of |= {self.names[i]: axis for axis, i in enumerate(entry_ids)}
        return list_sequence_paths(self.sequences, axis_of)

    def _read_entry(self, entry: Entry) -> Module | None:
        if entry is None:
            return None
        convs = _list_entry(entry)
        for conv in convs:
            if not isinstance(conv, Module):
                raise TypeError(f"convs must hold modules, but holds {conv!r}")
        if not isinstance(entry, list | tuple | ModuleList):
            return convs[0]
        if len(convs) != self.depth:
            raise ValueError(
                f"convs has a list of {len(convs)} convs for one factor, but depth is "
                f"{self.depth}; give one conv for each step, or one to reuse"
            )
        return ModuleList(convs)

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
        alphabets: list[AxisSequence] = [names]
        if len(used) == self.num_factors:
            alphabets.append(axes)
        return validate_sequences(sequences, alphabets, self.depth)

    def _add_off_axis_steps(self) -> None:
        if self.order == "tree":
            self.sequences.append((OFF_AXIS,) * self.depth)
        elif self.order == "composition":
            axes = self.sequences[0][: len(self.sequences[0]) // self.depth]
            self.sequences = [(*axes, OFF_AXIS) * self.depth]

    def _infer_out_channels(self) -> int | None:
        """Propagate the convs' declared channels, and reject any mismatch."""
        # The graph decides in which order named convs run, and here that matters.
        if self.names and self.order == "composition":
            entries = self._executors[-1:] if self.off_axis else self._executors
            counts = {entry[-1].out_channels for entry in entries if entry}
            return counts.pop() if len(counts) == 1 else None
        seen_channels: dict[Module, int] = {}

        def apply_step(step: Step, count: int | None) -> int | None:
            selected = _select_executors(self._executors, step)
            count = count or selected[0][1].in_channels
            if count is not None:
                _check_channels(selected, count, seen_channels)
            known = [e.out_channels for _, e in selected if e.out_channels is not None]
            check_same_channels(known)
            return next(iter(known), None)

        outputs = run_paths(
            self._paths, None, apply_step=apply_step, activate=lambda count: count
        )
        if None in outputs:
            return None
        return sum(filter(None, outputs))

    def __repr__(self) -> str:
        convs = [list(e) if isinstance(e, ModuleList) else e for e in self.convs]
        entries = dict(zip(self.names, convs, strict=True)) if self.names else convs
        options = f"order={self.order!r}, depth={self.depth}"
        if self.off_axis:
            options += f", off_axis_conv={self.off_axis_conv}"
        return f"{type(self).__name__}({entries}, {options})"


def _read_activation(act: Any) -> Callable[[Tensor], Tensor] | None:
    message = f"act must be a name such as 'relu', a module or None, but is {act!r}"
    if isinstance(act, str):
        try:
            return activation_resolver(act)
        except ValueError:
            raise ValueError(message) from None
    if act is not None and not callable(act):
        raise TypeError(message)
    return act


def _list_entry(entry: Any) -> list[Module]:
    if entry is None:
        return []
    if isinstance(entry, list | tuple | ModuleList):
        return list(entry)
    return [entry]


def _select_executors(
    executors: list[list[Executor]], step: Step
) -> list[tuple[int, Executor]]:
    """Return each axis with its executor. An entry of one conv reuses it."""
    return [(axis, executors[axis][use % len(executors[axis])]) for axis, use in step]


def _check_channels(
    step: list[tuple[int, Executor]], count: int, seen_channels: dict[Module, int]
) -> None:
    """Check that each conv gets the channels that it declares, or got before."""
    for axis, executor in step:
        conv = executor.conv
        expected = executor.in_channels or seen_channels.setdefault(conv, count)
        if count != expected:
            raise ValueError(
                f"the {type(conv).__name__} of factor {axis} takes {expected} "
                f"channels, but gets {count}; a conv that is reused must keep its "
                "number of channels, so match them or give a conv for each step"
            )
