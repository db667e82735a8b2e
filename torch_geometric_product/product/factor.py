"""One factor of a Cartesian product."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch_geometric.data import Data

from torch_geometric_product import ops
from torch_geometric_product._compat import (
    ConstantsModule,
    get_version,
    is_func_transform_active,
    is_tracing,
    suspend_tracing,
)
from torch_geometric_product._graph_io import (
    Edges,
    Graph,
    WeightKey,
    is_learnable,
    read_graph,
)
from torch_geometric_product._validation import (
    validate_edge_attr,
    validate_graph_size,
    validate_integer,
)
from torch_geometric_product.product._factor_arguments import (
    is_dense_matrix,
    is_edge_index,
    read_factor_input,
)
from torch_geometric_product.product._snapshot import LeafSnapshot
from torch_geometric_product.product.edges import build_chain


class Factor(ConstantsModule):
    r"""A graph that is one axis of a :class:`ProductGraph`.

    Messages flow from ``edge_index[0]`` to ``edge_index[1]``. A matrix is indexed as
    ``A[source, target]``, and a zero entry of a dense matrix is no edge.

    Constant weights are copied, and normalized once. Learnable weights (a parameter, or
    any tensor that requires a gradient) are normalized in every forward pass. A
    parameter is registered as ``weight``, so a model that holds the factor trains it.
    For weights that are computed from parameters, create the factor in ``forward``.

    Args:
        edge_index: The edges, of shape ``[2, num_edges]``. Or a whole graph: a
            ``Data``, a networkx graph, or a dense or sparse adjacency matrix. A tensor
            of shape ``[batch_size, n, n]`` holds one matrix for each sample.
        edge_weight: One weight for each edge.
        num_nodes: The number of nodes. By default, the highest index plus one.
        edge_attr: One row of features for each edge.
        weight: The attribute of a ``Data`` or networkx graph that holds its weights,
            or ``False`` for none. By default ``edge_weight``, else ``weight``, else a
            one-dimensional floating-point ``edge_attr``.

    Attributes:
        lambda_max: The ``lambda_max`` of a ``Data``, which ``ChebConv`` receives.
        batch_size: The number of matrices, if there is one for each sample.

    Example:
        >>> Factor(torch.tensor([[0, 1], [1, 2]]), num_nodes=4)
        Factor(num_nodes=4, num_edges=2)
    """

    num_nodes: int
    weight: Tensor | None
    lambda_max: Tensor | None = None
    batch_size: int | None = None

    # A factor stores either an edge list, or a dense matrix as ``weight``.
    _index: Tensor | None = None
    _attr: Tensor | None
    _loop_ids: Tensor | None = None  # both are None if there is no self loop
    _non_loop_ids: Tensor | None = None
    _offsets: tuple[int, ...] | None = None
    _index_version = 0
    _is_transposed = False
    _moved_to: torch.device | None = None  # the device, if weight stayed behind
    _snapshots: tuple[LeafSnapshot, ...] = ()
    _cache: dict[Hashable, Any]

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
        given = read_factor_input(edge_index, edge_weight, num_nodes, edge_attr, weight)
        vars(self).update(
            num_nodes=given.num_nodes,
            _index=_clone_constant(given.edge_index),
            _is_transposed=given.is_transposed,
        )
        self._attr = _clone_constant(given.attr)
        self.weight = _clone_constant(given.weight)
        if given.edge_index is not None:
            self._analyze_structure()
        elif given.weight is not None and given.weight.dim() == 3:
            self.batch_size = given.weight.size(0)
        if isinstance(edge_index, Data) and "lambda_max" in edge_index:
            value = torch.as_tensor(edge_index.lambda_max, dtype=torch.float64)
            self.lambda_max = _clone_constant(value.cpu().squeeze())
        tensors = self.weight, self._attr
        if not is_tracing() and not is_func_transform_active():
            computed = [z for z in tensors if z is not None and z.grad_fn is not None]
            vars(self)["_snapshots"] = tuple(map(LeafSnapshot, computed))

    def _analyze_structure(self) -> None:
        """Find the self loops and the diagonals, so that no layer has to read them."""
        assert self._index is not None
        with torch.inference_mode(False):
            differences = self._index[0] - self._index[1]
            loop_ids = non_loop_ids = offsets = None
            if not differences.all():
                loop_ids = (differences == 0).nonzero()[:, 0]
                non_loop_ids = differences.nonzero()[:, 0]
            if len(differences) <= (ops.MAX_DIAGONALS + 1) * self.num_nodes:
                offsets = _find_offsets(differences)
        vars(self).update(
            _loop_ids=loop_ids,
            _non_loop_ids=non_loop_ids,
            _offsets=offsets,
            _index_version=get_version(self._index),
        )

    def _refresh_structure(self) -> None:
        """Analyze the edges again if they were changed in place."""
        if self._index is not None and get_version(self._index) != self._index_version:
            self._analyze_structure()
            vars(self)["_cache"] = {}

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
        if factor._index is None:
            factor._is_transposed = not factor._is_transposed
        else:
            factor._index = _clone_constant(factor._index.flip(0))
            factor._analyze_structure()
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
        return cls(*build_chain(num_nodes, directed, closed=False))

    @classmethod
    def cycle(cls, num_nodes: int, directed: bool = False) -> Self:
        """Create the path with one more edge, from its last node to its first."""
        num_nodes = _validate_length(num_nodes, directed)
        # Closing a shorter chain would duplicate an edge or add a self loop.
        is_closed = num_nodes > (1 if directed else 2)
        return cls(*build_chain(num_nodes, directed, is_closed))

    @property
    def edge_index(self) -> Tensor:
        """The edges, of shape ``[2, num_edges]``."""
        if self._index is None:
            return self.edges(self_loops=True).edge_index
        return self._index

    @property
    def edge_weight(self) -> Tensor | None:
        """The current weights, of shape ``[num_edges]``, or ``None``."""
        return self.edges(self_loops=True).edge_weight

    @property
    def edge_attr(self) -> Tensor | None:
        """The edge features, one row for each edge, or ``None``."""
        return self.edges(self_loops=True).edge_attr

    @property
    def num_edges(self) -> int:
        return self.edge_index.size(1)

    @property
    def learnable(self) -> bool:
        """Whether the weights or the features are read in every forward pass."""
        state = self.__dict__  # it holds no parameter and no parametrization
        return (
            "weight" not in state
            or is_learnable(state["weight"])
            or is_learnable(self._attr)
        )

    # The layers read a factor through the members from here to ``remember``.

    @property
    def device(self) -> torch.device:
        tensor = self.weight if self._index is None else self._index
        assert tensor is not None
        return self._moved_to or tensor.device

    @property
    def is_dense(self) -> bool:
        """Whether the factor stores a matrix instead of an edge list."""
        return self._index is None

    @property
    def offsets(self) -> tuple[int, ...] | None:
        """The distinct non-zero values of ``source - target``, if there are few."""
        return self._offsets

    def get_matrix(self) -> ops.DenseMatrix | ops.LowRankMatrix | None:
        """Return the adjacency ``[target, source]``, unless it is an edge list."""
        if self._index is not None:
            return None
        matrix, _ = self._read_values()
        if matrix is None or matrix.dim() < 2:
            raise ValueError(
                "the factor stores a matrix, so its weight must stay a matrix; create "
                "a new Factor from edge_index and the new weights"
            )
        if padding := self.num_nodes - matrix.size(-1):
            matrix = torch.nn.functional.pad(matrix, (0, padding, 0, padding))
        return ops.DenseMatrix(matrix if self._is_transposed else matrix.mT)

    def edges(self, self_loops: bool = False) -> Edges:
        """Return the current edges, by default without the self loops."""
        weight, attr = self._read_values()
        index = self._index
        if index is None:
            return self._list_matrix_entries(weight, attr, self_loops)  # type: ignore[arg-type]
        if weight is not None:
            if weight.layout != torch.strided:
                weight = weight.to_sparse_coo().coalesce().values()
            if weight.numel() != index.size(1):
                raise ValueError(
                    f"the factor's weight has {weight.numel():,} values, but it has "
                    f"{index.size(1):,} edges; create a new Factor when the edges "
                    "change"
                )
            weight = weight.flatten().to(index.device)
        attr = attr if attr is None else attr.to(index.device)
        edges = Edges(index, weight, self.num_nodes, attr)
        if not is_tracing():
            self._refresh_structure()
        if self_loops or self._non_loop_ids is None:
            return edges
        return edges.select(self._non_loop_ids)

    def select_loops(self) -> Edges | None:
        """Return the self loops of an edge list, or ``None`` if it has none."""
        if self._loop_ids is None:
            return None
        return self.edges(self_loops=True).select(self._loop_ids)

    def remember[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Return ``build()``, computed once. It must depend on nothing learnable."""
        # A compiled graph that read the cache would recompile whenever it changed.
        if is_tracing():
            if not self._can_fold_constants():
                return build()
            with suspend_tracing():
                return build()
        self._refresh_structure()
        state = self.__dict__
        weight = state.get("weight")
        version = 0 if weight is None or weight.requires_grad else get_version(weight)
        if self._cache.get("version") != version:
            state["_cache"] = {"version": version}
        cache = self._cache
        if key not in cache:
            if is_func_transform_active():  # its tensors must not outlive it
                return build()
            with torch.inference_mode(False):
                cache[key] = build()
        return cache[key]

    def _can_fold_constants(self) -> bool:
        """Return whether ``torch.export`` may store results instead of their steps."""
        if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting():
            return False
        return type(self._index) is Tensor and not self.learnable

    def _read_values(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the current weights and features, on the factor's device."""
        for snapshot in self._snapshots:
            snapshot.check()
        weight, attr = self.weight, self._attr
        if self._moved_to is not None:
            weight = weight if weight is None else weight.to(self._moved_to)
            attr = attr if attr is None else attr.to(self._moved_to)
        return weight, attr

    def _list_matrix_entries(
        self, matrix: Tensor, attr: Tensor | None, self_loops: bool
    ) -> Edges:
        if matrix.dim() == 3:
            raise ValueError(
                "the factor has one matrix for each sample, so it has no single edge "
                "list; use AnisotropicConv or a GCN, SAGE, GIN, GraphConv or Cheb "
                "conv, or create a Factor of one matrix"
            )
        index = matrix.nonzero().t().contiguous()
        ids = index[0] * matrix.size(1) + index[1]
        if attr is not None:  # it has a row for each entry, or for each non-zero one
            attr = attr.to(ids.device)
            attr = attr[ids] if attr.shape[:1] == (matrix.numel(),) else attr
            validate_edge_attr(attr, len(ids))
        edges = Edges(index, matrix.reshape(-1)[ids], self.num_nodes, attr)
        if not self_loops:
            edges = edges.select((index[0] != index[1]).nonzero()[:, 0])
        return edges.reverse() if self._is_transposed else edges

    def _convert_constants(self, convert: Callable[[Tensor], Tensor]) -> None:
        # A learnable tensor stays the user's own, since a moved copy would not update.
        state = vars(self)
        self._refresh_structure()
        if self._index is None and is_learnable(state.get("weight")):
            self._moved_to = convert(torch.empty(0, device=self.device)).device
        for name in ("_index", "_loop_ids", "_non_loop_ids", "_attr", "weight"):
            tensor = state.get(name)
            if tensor is not None and not is_learnable(tensor):
                state[name] = converted = convert(tensor)
                # Weights may overflow or underflow in a narrower dtype.
                is_narrowed = name == "weight" and converted.itemsize < tensor.itemsize
                if is_narrowed and not converted.is_mps:
                    state[name] = tensor.to(converted.device)
        state.update(
            _cache={},
            _index_version=0 if self._index is None else get_version(self._index),
        )

    def extra_repr(self) -> str:
        if self._index is None and self.weight is not None:
            return f"num_nodes={self.num_nodes}, dense={list(self.weight.shape)}"
        return f"num_nodes={self.num_nodes}, num_edges={self.num_edges}"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight":
            vars(self).update(_cache={}, _snapshots=())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": {}, "_snapshots": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        index = self._index
        if "_kept" in state:  # format version 1, where a learnable matrix has n² edges
            del self._kept
            assert index is not None
            size = self.num_nodes
            if index.size(1) == size**2 and is_dense_matrix(self.weight, size):
                self._is_transposed = size > 1 and bool(index[0, 1])
                self._index = index = None
        if index is not None and not index.is_meta:
            self._analyze_structure()


class AnyLengthPath(Factor):
    """A path whose length each call takes from its signal; see :meth:`Factor.path`."""

    def __init__(self, directed: bool) -> None:
        ConstantsModule.__init__(self)
        self.num_nodes = None  # type: ignore[assignment]
        self.weight, self._attr, self.directed = None, None, bool(directed)

    @property
    def device(self) -> torch.device:
        return torch.get_default_device()  # it holds no tensor

    @property
    def is_dense(self) -> bool:
        return False

    @property
    def offsets(self) -> tuple[int, ...]:
        return (-1,) if self.directed else (-1, 1)

    def edges(self, self_loops: bool = False) -> Edges:
        raise ValueError(
            "Factor.path(None) has no edges until a layer is called on it; use "
            "Factor.path(num_nodes) here"
        )

    def extra_repr(self) -> str:
        return f"directed={self.directed}"


def _validate_length(num_nodes: int, directed: bool) -> int:
    num_nodes = validate_integer(num_nodes, "num_nodes", 1)
    size = num_nodes * (2 if directed else 3)
    validate_graph_size(size, "a factor of num_nodes nodes")
    return num_nodes


def _find_offsets(differences: Tensor) -> tuple[int, ...] | None:
    """Return the sorted distinct non-zero values, or ``None`` if there are many."""
    # A sample rejects most graphs, and leaves few values of the others to be sorted.
    sample = differences[:: len(differences) // 256 + 1]
    offsets = set(sample.tolist()) - {0}
    if len(offsets) <= ops.MAX_DIAGONALS and len(sample) < len(differences):
        is_new = differences != 0
        for offset in offsets:
            is_new &= differences != offset
        offsets.update(differences[is_new].unique()[: ops.MAX_DIAGONALS + 1].tolist())
    return tuple(sorted(offsets)) if len(offsets) <= ops.MAX_DIAGONALS else None


def _clone_constant[T: (Tensor, Tensor | None)](tensor: T) -> T:
    """Copy a constant tensor, which may come from inference mode."""
    if tensor is None or is_learnable(tensor):
        return tensor
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return tensor.clone(memory_format=torch.contiguous_format)
    with torch.inference_mode(False):
        return tensor.clone(memory_format=torch.contiguous_format)
