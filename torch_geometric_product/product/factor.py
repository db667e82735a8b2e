"""One factor of a Cartesian product."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import Module, Parameter
from torch_geometric.data import Data

from torch_geometric_product._compat import (
    ConstantsModule,
    check_tensor,
    is_func_transform_active,
    is_tracing,
    leave_inference_mode,
)
from torch_geometric_product._graph_io import (
    Edges,
    Graph,
    WeightKey,
    is_learnable,
    read_graph,
)
from torch_geometric_product._migrations.graphs import migrate_factor
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._validation import validate_graph_size, validate_integer
from torch_geometric_product.product._chains import rank_chain_nodes, rank_matrix_nodes
from torch_geometric_product.product._computed import Source, find_sources
from torch_geometric_product.product._constants import convert_constant, copy_constant
from torch_geometric_product.product._factor_arguments import (
    FactorArguments,
    is_edge_index,
    read_factor_arguments,
)
from torch_geometric_product.product.adjacency import (
    Adjacency,
    DenseAdjacency,
    EdgePattern,
    SparseAdjacency,
)
from torch_geometric_product.product.edges import build_chain, remove_loops

# The attribute, and thus the key in a state dict, of each argument that is learnable.
_LEARNABLE_ATTRIBUTES = {"weight": "weight", "edge_attr": "_attr"}
_READ_ONLY = frozenset(
    ("weight", "edge_index", "edge_weight", "edge_attr", "num_nodes", "lambda_max")
)
# Module.__setattr__ would register a Factor, and takes half the time of a constructor.
_UNREGISTERED = frozenset(
    ("_arguments", "_pattern", "_adjacency", "_sources", "_source")
)
_MAX_CACHED_LENGTHS = 16


class Factor(Serializable, ConstantsModule):
    r"""A graph that is one axis of a :class:`ProductGraph`.

    Messages flow from ``edge_index[0]`` to ``edge_index[1]``. A matrix is indexed as
    ``A[source, target]``, and a zero entry of a dense matrix is no edge.

    The edges and any constant weights are copied, and never change: the accessors
    return copies, and an assignment raises an error. Learnable weights (a parameter, or
    any tensor that requires a gradient) are read in every forward pass. A parameter is
    registered as ``weight``, so a model that holds the factor trains it. For weights
    that are computed from parameters, create the factor in ``forward``.

    Args:
        edge_index: The edges, of shape ``[2, num_edges]``. Or a whole graph: a
            ``Data``, a networkx graph, or a dense or sparse adjacency matrix. A tensor
            of shape ``[batch_size, n, n]`` holds one matrix for each sample. With shape
            ``[batch_size, steps, n, n]``, it holds one for each step of the preceding
            axis too. A ``batch_size`` of 1 applies to all samples.
        edge_weight: One weight for each edge.
        num_nodes: The number of nodes. By default, the highest index plus one.
        edge_attr: One row of features for each edge.
        weight: The attribute of a ``Data`` or networkx graph that holds its weights,
            or ``False`` for none. By default ``edge_weight``, else ``weight``, else a
            one-dimensional floating-point ``edge_attr``.

    Example:
        >>> Factor(torch.tensor([[0, 1], [1, 2]]), num_nodes=4)
        Factor(num_nodes=4, num_edges=2)
    """

    weight: Tensor | None
    _arguments: FactorArguments  # with None instead of each learnable tensor
    _learnable_names: tuple[str, ...] = ()
    _device_tensor: Tensor | None = None  # for a matrix that stays on the user's device
    _matrix_rank: Tensor | None = None  # as in EdgePattern, for the initial matrix
    _derived_names: ClassVar[tuple[str, ...]] = ("_pattern", "_adjacency", "_sources")
    _migrate_state = staticmethod(migrate_factor)

    def __init__(
        self,
        edge_index: ArrayLike | Graph,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
        edge_attr: Tensor | None = None,
        *,
        weight: WeightKey = None,
    ) -> None:
        super().__init__()
        arguments: Any = read_factor_arguments(
            edge_index,
            edge_weight=edge_weight,
            num_nodes=num_nodes,
            edge_attr=edge_attr,
            weight_key=weight,
        )
        if isinstance(edge_index, Data) and "lambda_max" in edge_index:
            values = torch.as_tensor(edge_index.lambda_max).flatten()
            arguments["lambda_max"] = tuple(values.tolist())
        for name, attribute in _LEARNABLE_ATTRIBUTES.items():
            if is_learnable(arguments[name]):
                self._learnable_names += (name,)
                setattr(self, attribute, arguments[name])
                arguments[name] = None
        for name in ("edge_index", "weight", "edge_attr"):
            arguments[name] = copy_constant(arguments[name])
        self._arguments = arguments
        matrix = self._get_value("weight")
        if arguments["edge_index"] is None and type(matrix) is not Parameter:
            self._device_tensor = torch.empty(0, device=matrix.device)
        if arguments["edge_index"] is None:
            self._matrix_rank = rank_matrix_nodes(matrix, arguments)
        self._derive_attributes()

    def _derive_attributes(self) -> None:
        index = self._arguments["edge_index"]
        self._pattern = None
        if index is not None:
            with leave_inference_mode():
                self._pattern = EdgePattern.analyze(
                    index, self._arguments["num_nodes"], allow_dense=True
                )
                self._pattern.rank = rank_chain_nodes(self._pattern)
        self._record_sources()
        self._adjacency = None
        if not self._learnable_names:
            self._adjacency = self._build_adjacency(is_persistent=True)

    def _record_sources(self) -> None:
        self._sources: list[Source] = []
        if not is_tracing() and not is_func_transform_active():
            for name in self._learnable_names:
                self._sources += find_sources(self._get_value(name))

    @classmethod
    def from_graph(cls, graph: Graph, weight: WeightKey = None) -> Self:
        """Create a factor from a whole graph. A 2 × 2 tensor is a matrix here."""
        if is_edge_index(graph, None):
            return cls(*read_graph(graph, weight, "the factor"))
        return cls(graph, weight=weight)

    @classmethod
    def from_adj_t(cls, adj_t: Graph) -> Self:
        """Create the factor of PyG's transposed matrix ``adj_t[target, source]``."""
        factor = cls.from_graph(adj_t)
        arguments = factor._arguments
        if arguments["edge_index"] is None:
            arguments["is_transposed"] = not arguments["is_transposed"]
            matrix = factor._get_value("weight")
            factor._matrix_rank = rank_matrix_nodes(matrix, arguments)
        else:
            arguments["edge_index"] = copy_constant(arguments["edge_index"].flip(0))
        factor._derive_attributes()
        return factor

    @classmethod
    def path(cls, num_nodes: int | None, directed: bool = False) -> Factor:
        """Create the path 0, 1, 2, …. If directed, its edges run from t to t + 1.

        With ``num_nodes=None``, each call takes the length from its signal, which must
        be in grid form.
        """
        if num_nodes is None:
            return AnyLengthPath(directed)
        num_nodes = _validate_length(num_nodes, directed)
        return cls(build_chain(num_nodes, directed), num_nodes=num_nodes)

    @classmethod
    def cycle(cls, num_nodes: int, directed: bool = False) -> Self:
        """Create the path with one more edge, from its last node to its first."""
        num_nodes = _validate_length(num_nodes, directed)
        # Closing a shorter chain would duplicate an edge or add a self loop.
        closed = num_nodes > (1 if directed else 2)
        return cls(build_chain(num_nodes, directed, closed=closed), num_nodes=num_nodes)

    @property
    def num_nodes(self) -> int:
        return self._arguments["num_nodes"]

    @property
    def num_edges(self) -> int:
        return self._get_adjacency().get_edges().edge_index.size(1)

    @property
    def edge_index(self) -> Tensor:
        """A copy of the edges, of shape ``[2, num_edges]``."""
        return self._get_adjacency().get_edges().edge_index.clone()

    @property
    def edge_weight(self) -> Tensor | None:
        """The current weights, of shape ``[num_edges]``, or ``None``."""
        return copy_constant(self._get_adjacency().get_edges().edge_weight)

    @property
    def edge_attr(self) -> Tensor | None:
        """The edge features, one row for each edge, or ``None``."""
        return copy_constant(self._get_adjacency().get_edges().edge_attr)

    @property
    def lambda_max(self) -> Tensor | None:
        """The ``lambda_max`` of a ``Data``, which ``ChebConv`` receives."""
        if not self._arguments["lambda_max"]:
            return None
        return torch.tensor(
            self._arguments["lambda_max"], dtype=torch.float64
        ).squeeze()

    @property
    def batch_size(self) -> int | None:
        """The size of the first dimension, if there is a matrix for each sample."""
        if not self.is_dense:
            return None
        return next(iter(self._get_adjacency().batch_shape), None)

    @property
    def learnable(self) -> bool:
        """Whether the weights or the features are read in every forward pass."""
        return bool(self._learnable_names)

    @property
    def is_dense(self) -> bool:
        """Whether the factor stores a matrix instead of an edge list."""
        return self._arguments["edge_index"] is None

    @property
    def device(self) -> torch.device:
        return self._get_storage_device()

    def _get_storage_device(self) -> torch.device:
        for tensor in (self._arguments["edge_index"], self._device_tensor):
            if tensor is not None:
                return tensor.device
        return self._get_value("weight").device

    def edges(self, self_loops: bool = False) -> Edges:
        """Return a copy of the current edges, by default without the self loops."""
        index, weight, num_nodes, attr = edges = self._get_adjacency().get_edges()
        may_have_loops = self.is_dense or self._pattern.split_ids  # type: ignore[union-attr]
        if may_have_loops and not self_loops:
            return remove_loops(edges)
        return Edges(
            index.clone(), copy_constant(weight), num_nodes, copy_constant(attr)
        )

    def _get_adjacency(self) -> Adjacency:
        """Return the edges with their current values. Layers read nothing else."""
        if self._adjacency is not None:
            return self._adjacency
        for source in self._sources:
            source.check_unchanged()
        return self._build_adjacency(is_persistent=False)

    def _bind_length(self, length: int, device: torch.device) -> Adjacency:
        """Return the adjacency for a signal that has this length along the factor."""
        return self._get_adjacency()

    def _list_source_factors(self) -> list[Factor]:
        """Return the factors from which this one's values are computed."""
        return []

    def _build_adjacency(self, is_persistent: bool) -> Adjacency:
        # A learnable tensor that is no parameter stays on the user's device.
        device = self._get_storage_device()
        weight = self._get_value("weight")
        attr = self._get_value("edge_attr")
        if weight is not None:
            weight = weight.to(device)
        if attr is not None:
            attr = attr.to(device)
        adjacency: Adjacency
        if self._pattern is None:
            adjacency = DenseAdjacency(
                _validate_matrix(weight),
                self.num_nodes,
                attr,
                is_transposed=self._arguments["is_transposed"],
                is_persistent=is_persistent,
            )
            if self._matrix_rank is not None:
                adjacency.rank = self._matrix_rank.to(device)
        else:
            weight = _flatten_weight(weight, self._pattern.index)
            adjacency = SparseAdjacency(
                self._pattern, weight, attr, is_persistent=is_persistent
            )
        adjacency.lambda_max = self._arguments["lambda_max"]
        return adjacency

    def _get_value(self, name: str) -> Any:
        """Return the argument ``weight`` or ``edge_attr`` itself, not a copy."""
        if name in self._learnable_names:
            return getattr(self, _LEARNABLE_ATTRIBUTES[name])
        return self._arguments[name]  # type: ignore[literal-required]

    def _convert_constants(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._device_tensor = convert_constant(self._device_tensor, convert)
        arguments: Any = dict(self._arguments)
        for name in ("edge_index", "weight", "edge_attr"):
            arguments[name] = convert_constant(
                arguments[name], convert, keep_precision=name == "weight"
            )
        if all(arguments[name] is value for name, value in self._arguments.items()):
            return  # the cache stays valid
        self._arguments = arguments
        if self._pattern is not None:
            self._pattern = self._pattern.replace_index(arguments["edge_index"])
        if self._adjacency is not None:
            self._adjacency = self._build_adjacency(is_persistent=True)

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", *_: bool, **__: bool
    ) -> Iterator[tuple[str, Module]]:
        """List the factor once, however many graphs of a model share it.

        ``torch.func.functional_call`` would not restore a parameter that it replaced
        twice.

        :meta private:
        """
        return super().named_modules(memo, prefix)

    def extra_repr(self) -> str:
        if self.is_dense:
            shape = list(self._get_value("weight").shape)
            return f"num_nodes={self.num_nodes}, dense={shape}"
        return f"num_nodes={self.num_nodes}, num_edges={self.num_edges}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and name not in self._learnable_names:
            return copy_constant(self._arguments["weight"])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _READ_ONLY and name not in self._learnable_names:
            raise AttributeError(
                f"a Factor's {name} cannot be assigned; create a new one, as in "
                "Factor(factor.edge_index, new_weight, factor.num_nodes), and a new "
                "ProductGraph of it, or give the factor a Parameter to update"
            )
        if name in _UNREGISTERED:
            object.__setattr__(self, name, value)
            return
        super().__setattr__(name, value)
        if name == "weight":
            self._record_sources()


class AnyLengthPath(Factor):
    """A path whose length each call takes from its signal; see :meth:`Factor.path`."""

    _derived_names = (*Factor._derived_names, "_paths")

    def __init__(self, directed: bool) -> None:
        super().__init__([], num_nodes=1)
        self._is_directed = bool(directed)

    def _derive_attributes(self) -> None:
        super()._derive_attributes()
        self._paths: dict[tuple[int, torch.device], Adjacency] = {}

    @property
    def num_nodes(self) -> Any:
        return None

    @property
    def directed(self) -> bool:
        return self._is_directed

    def _get_adjacency(self) -> Adjacency:
        raise ValueError(
            "Factor.path(None) has no edges until a layer is called on it; use "
            "Factor.path(num_nodes) here"
        )

    def _bind_length(self, length: int, device: torch.device) -> Adjacency:
        if is_tracing() or is_func_transform_active():
            return self._build_path(length, device)
        path = self._paths.get((length, device))
        if path is None:
            if len(self._paths) >= _MAX_CACHED_LENGTHS:
                self._paths.clear()
            with leave_inference_mode():
                path = self._paths[length, device] = self._build_path(length, device)
        return path

    def _build_path(self, length: int, device: torch.device) -> Adjacency:
        pattern = EdgePattern(
            build_chain(length, self.directed, device=device),
            length,
            offsets=(-1,) if self.directed else (-1, 1),
            is_persistent=True,
            allow_dense=True,
        )
        return SparseAdjacency(pattern, is_persistent=True)

    def extra_repr(self) -> str:
        return f"directed={self.directed}"


def _validate_length(num_nodes: int, directed: bool) -> int:
    num_nodes = validate_integer(num_nodes, "num_nodes", 1)
    size = num_nodes * (2 if directed else 3)
    validate_graph_size(size, "a factor of num_nodes nodes")
    return num_nodes


def _validate_matrix(weight: Tensor | None) -> Tensor:
    if weight is None or weight.dim() < 2:
        raise ValueError(
            "the factor stores a matrix, so its weight must stay a matrix; create a "
            "new Factor from edge_index and the new weights"
        )
    return weight


def _flatten_weight(weight: Tensor | None, index: Tensor) -> Tensor | None:
    """Return ``[num_edges]``, from a vector, a column or a sparse matrix."""
    if weight is None:
        return None
    num_edges = index.size(1)
    if weight.layout != torch.strided:
        entries = weight.to_sparse_coo().coalesce()
        weight = entries.values()
        if len(weight) == num_edges:  # the matrix may be a transposed one
            is_same = [(entries.indices() == z).all() for z in (index, index.flip(0))]
            message = "the factor's sparse matrix has other entries than its edges"
            check_tensor(
                is_same[0] | is_same[1], f"{message}; create a new Factor", False
            )
    if weight.numel() != num_edges:
        raise ValueError(
            f"the factor's weight has {weight.numel():,} values, but it has "
            f"{num_edges:,} edges; create a new Factor when the edges change"
        )
    return weight.flatten()
