"""The contract of every ``Domain``, against dense matrices on its flat signals."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from tests.oracles import build_adjacency, sample_factor
from torch_geometric_product import Factor, NearProductGraph, ProductBatch, ProductGraph
from torch_geometric_product._graph_io import Edges
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.product.normalization import describe_shift

SHAPE = (4, 3)


class Case(NamedTuple):
    """The arguments of a layer, and the same graph as an edge list."""

    x: torch.Tensor
    graph: object
    data: Data
    arguments: dict = {}  # noqa: RUF012
    mask: torch.Tensor | None = None


def sample_product(shape=SHAPE, **options):
    factors = [Factor(*sample_factor(size).edges()) for size in shape]
    return ProductGraph(*factors, **options)


def sample_signal(*shape):
    return torch.randn(2, *shape, 3, dtype=torch.float64)


def add_off_axis_edges(data):
    index = torch.cat([data.edge_index, torch.tensor([[0, 7], [4, 3]])], 1)
    weight = torch.cat([data.edge_weight, torch.tensor([2.0, 0.5])])
    return Data(
        edge_index=index, edge_weight=weight, node_coord=data.node_coord, num_nodes=12
    )


def build_grid_case():
    graph = sample_product()
    return Case(sample_signal(*SHAPE), graph, graph.to_data())


def build_permuted_case():
    graph = sample_product(coord=sample_product().to_data().node_coord.flip(0))
    return Case(sample_signal(12), graph, graph.to_data())


def build_edge_index_case():
    data = add_off_axis_edges(sample_product().to_data())
    arguments = {"edge_weight": data.edge_weight, "node_coord": data.node_coord}
    return Case(sample_signal(12), data.edge_index, data, arguments)


def build_masked_case():
    mask = torch.arange(12).view(SHAPE) % 5 > 0
    graph = sample_product().subgraph(mask)
    return Case(sample_signal(*SHAPE), graph, graph.to_data(), mask=mask)


def build_approximate_case():
    product = sample_product()
    data = add_off_axis_edges(product.to_data())
    edges = Edges(data.edge_index, data.edge_weight, 12)
    graph = NearProductGraph(*product.factors, coord=data.node_coord, edges=edges)
    return Case(sample_signal(12), graph, data)


def build_batch_case():
    products = [sample_product(), sample_product(shape=(2, 5))]
    factors = [
        Batch.from_data_list([ProductGraph(p[axis]).to_data() for p in products])
        for axis in range(2)
    ]
    data = Batch.from_data_list([product.to_data() for product in products])
    return Case(sample_signal(22), ProductBatch(*factors), data)


CASES = {
    "grid": build_grid_case,
    "permuted": build_permuted_case,
    "edge_index": build_edge_index_case,
    "masked": build_masked_case,
    "approximate": build_approximate_case,
    "batch": build_batch_case,
}


@pytest.fixture(params=[*CASES, "sharded"])
def case(request, tmp_path, monkeypatch):
    if request.param in CASES:
        yield CASES[request.param]()
        return
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    grid = build_grid_case()
    mesh = init_device_mesh("cpu", (1,))
    yield grid._replace(x=distribute_tensor(grid.x, mesh, [Shard(1)]))
    dist.destroy_process_group()


def read_domain(case):
    has_off_axis = type(case.x) is torch.Tensor
    layer = AnisotropicConv(3, 3, off_axis=has_off_axis)
    arguments = {"edge_weight": None, "node_coord": None, "edge_attr": None}
    return layer._read_domain(case.x, case.graph, **arguments | case.arguments)


def to_rows(case, x):
    """Return a plain signal ``[2, nodes, channels]``, in the order of ``case.data``."""
    if type(x) is not torch.Tensor:
        x = x.full_tensor()
    if case.mask is not None:
        return x[:, case.mask]
    return x.flatten(1, -2)


def apply_on_domain(case, function):
    domain = read_domain(case)
    y = function(domain, domain.to_canonical(case.x))
    return to_rows(case, domain.from_canonical(y, case.x))


def build_axis_matrix(data, axes):
    """Return ``A[target, source]`` of some axes, of which axis 2 is off-axis."""
    is_changed = data.node_coord[:, None] != data.node_coord
    axis = is_changed.long().argmax(2).masked_fill(is_changed.all(2), 2)
    return build_adjacency(data).t() * torch.isin(axis, torch.tensor(axes))


def normalize(matrix, name, reverse):
    if reverse:
        matrix = matrix.t()
    in_degree = matrix.abs().sum(1, keepdim=True)
    out_degree = matrix.abs().sum(0, keepdim=True)
    shifts = {
        "adjacency": matrix,
        None: in_degree[:, 0].diag() - matrix,
        "rw": -matrix / in_degree,
        "sym": -matrix / (in_degree * out_degree).sqrt(),
    }
    return shifts[name].nan_to_num()


def test_canonical_form_is_reversible(case):
    actual = apply_on_domain(case, lambda _, x: 2 * x[..., :2])
    assert_close(actual, 2 * to_rows(case, case.x)[..., :2])


@pytest.mark.parametrize("name", ["sym", "rw", None, "adjacency"])
@pytest.mark.parametrize(("reverse", "dilation"), [(False, 1), (True, 3)])
def test_shifts_equal_dense_matrices(case, name, reverse, dilation, backend):
    normalization = describe_shift(name, reverse)

    def compute_expected(axes):
        shift = normalize(build_axis_matrix(case.data, axes), name, reverse)
        return shift.matrix_power(dilation) @ to_rows(case, case.x)

    for axis in range(3):

        def multiply(domain, x, axis=axis):
            shift = domain.get_shift(axis, normalization, x, dilation=dilation)
            return shift.multiply(x)

        assert_close(apply_on_domain(case, multiply), compute_expected([axis]))

    def multiply_isotropic(domain, x):
        shift = domain.get_isotropic_shift(normalization, x, dilation=dilation)
        return shift.multiply(x.flatten(1, -2)).view_as(x)

    assert_close(apply_on_domain(case, multiply_isotropic), compute_expected([0, 1]))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_map_fibers_passes_the_edges_of_the_axis(case, axis):
    def sum_sources(x, adjacency, dim):
        index, weight, num_nodes, _ = adjacency.get_edges()
        assert x.size(dim) == num_nodes
        messages = x.index_select(dim, index[0])
        if weight is not None:
            messages = (messages.movedim(dim, -1) * weight).movedim(-1, dim)
        return torch.zeros_like(x).index_add(dim, index[1], messages)[..., :2]

    actual = apply_on_domain(case, lambda d, x: d.map_fibers(sum_sources, x, axis))
    expected = build_axis_matrix(case.data, [axis]) @ to_rows(case, case.x)
    assert_close(actual, expected[..., :2])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_fiber_holds_the_nodes_that_agree_in_the_other_coordinate(case, axis):
    def sum_fibers(x, adjacency, dim):
        if adjacency.label_fibers is None:
            return x.sum(dim, keepdim=True).expand_as(x)
        fiber = adjacency.label_fibers()
        return torch.zeros_like(x).index_add(dim, fiber, x).index_select(dim, fiber)

    other = case.data.node_coord[:, 1 - axis]
    is_same_fiber = other[:, None] == other
    if "batch" in case.data:
        is_same_fiber &= case.data.batch[:, None] == case.data.batch
    actual = apply_on_domain(case, lambda d, x: d.map_fibers(sum_fibers, x, axis))
    assert_close(actual, is_same_fiber.double() @ to_rows(case, case.x))


def test_a_nan_stays_in_its_sample(case):
    def multiply(domain, x):
        x = x.index_fill(0, torch.tensor([0]), math.nan)
        return domain.get_shift(0, describe_shift("sym"), x).multiply(x)

    assert apply_on_domain(case, multiply)[1].isfinite().all()
