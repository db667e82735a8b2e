"""A state dict reproduces its model, whichever release saved it."""

import copy
import io
import pickle
from pathlib import Path

import networkx as nx
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from tests.oracles import randomize_parameters
from tests.wavelets.graphs import (
    build_random_graph,
    fit_wavelets,
    get_fitted_graph,
    read_basis,
)
from torch_geometric_product import Factor, ProductGraph, WaveletBasis
from torch_geometric_product.models import WaveletGraphClassifier, WaveletNodeClassifier
from torch_geometric_product.nn import WaveletConv

FILTERS = ["spectral", "diagonal", "full"]
RELEASED = torch.load(Path(__file__).parents[1] / "fixtures/wavelet_layers_v1.pt")


def build_model(basis, filter="diagonal"):
    conv = randomize_parameters(WaveletConv(2, 3, filter, basis.num_nodes))
    return torch.nn.ModuleDict({"basis": basis, "conv": conv}).double()


def fit_product(seed, size=30, graph_seed=0, **options):
    road = nx.random_regular_graph(4, size, seed=graph_seed)
    graph = ProductGraph(Factor.path(4), road)
    return WaveletBasis.from_product(graph, seed=seed, **options)


def fit_batch(seed):
    graphs = [get_fitted_graph(size, seed=seed) for size in (23, 0, 1, 9)]
    return read_basis(Batch.from_data_list(graphs))


def build_state(basis, release):
    state = basis.state_dict()
    if release == "0.2":  # which stored no checksum of the graph
        state.update({k: v[:2] for k, v in state.items() if "version" in k})
    return state


def fit_released_product():
    graph = ProductGraph(*(Data(**factor) for factor in RELEASED["factors"]))
    return WaveletBasis.from_product(graph, dtype=torch.float64)


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize(
    "fit",
    [
        fit_product,
        lambda seed: fit_product(seed, matrix="laplacian", select="random"),
        lambda seed: read_basis(get_fitted_graph(seed=seed)),
        fit_batch,
    ],
    ids=["product", "paper", "data", "batch"],
)
def test_state_dict_restores_the_basis(fit, filter):
    """Another seed stands in for a refit on another processor."""
    saved, loaded = build_model(fit(1), filter), build_model(fit(2), filter)
    x, file = torch.randn(saved.basis.num_nodes, 2).double(), io.BytesIO()
    expected = saved.conv(x, saved.basis)
    assert not torch.allclose(loaded.basis.analyze(x), saved.basis.analyze(x))
    torch.save(saved.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(loaded.conv(x, loaded.basis), expected, atol=0, rtol=0)
    assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("filter", ["diagonal", "full"])
def test_filter_raises_on_another_basis(filter):
    basis, other, x = fit_product(1), fit_product(2), torch.randn(4, 30, 2)
    conv, restored = (WaveletConv(2, 3, filter, 120) for _ in range(2))
    conv(x, basis)
    restored.load_state_dict(conv.state_dict())
    for layer in conv, restored, copy.deepcopy(conv):
        layer.double()(x.double(), copy.deepcopy(basis).double())
        with pytest.raises(ValueError, match="trained on another basis"):
            layer(x.double(), other)
    conv.reset_parameters()
    assert conv(x.double(), other).shape == (4, 30, 3)


def test_filter_raises_on_another_node_order():
    factors, conv = (Factor.path(4), Factor.cycle(3)), WaveletConv(1, 1, "diagonal", 12)
    coord = torch.cartesian_prod(torch.arange(4), torch.arange(3)).flip(0)
    conv(torch.ones(12, 1), WaveletBasis.from_product(ProductGraph(*factors)))
    with pytest.raises(ValueError, match="trained on another basis"):
        conv(
            torch.ones(12, 1),
            WaveletBasis.from_product(ProductGraph(*factors, coord=coord)),
        )


@pytest.mark.parametrize("release", ["0.2", "current"])
@pytest.mark.parametrize(
    "fit_target",
    [
        lambda: fit_product(2, size=9),
        lambda: fit_product(2, graph_seed=1),  # has the same degrees
        lambda: read_basis(get_fitted_graph()),
        lambda: WaveletBasis.from_product(ProductGraph.grid(3, 5, 2)),
    ],
    ids=["size", "edges", "fewer factors", "more factors"],
)
def test_checkpoint_of_another_graph_leaves_the_basis(fit_target, release):
    saved = build_model(fit_product(1), "spectral")
    model = build_model(fit_target(), "spectral")
    expected = model.basis.axes[-1].checksum
    state = saved.state_dict()
    state.update(
        {f"basis.{k}": v for k, v in build_state(saved.basis, release).items()}
    )
    model.load_state_dict(state)
    assert model.basis.axes[-1].checksum == expected
    assert_close(model.conv.state_dict(), saved.conv.state_dict())


@pytest.mark.parametrize("normalization", ["sym", None])
def test_checkpoint_without_a_graph_checksum_restores_the_basis(normalization):
    saved, basis = (fit_product(seed, normalization=normalization) for seed in (1, 2))
    basis.load_state_dict(build_state(saved, "0.2"))
    assert_close(basis.state_dict(), saved.state_dict())


def test_rounding_of_the_edge_weights_is_not_another_graph():
    data = build_random_graph(23)
    saved = read_basis(fit_wavelets(data, seed=1))
    data.edge_weight = data.edge_weight.nextafter(torch.tensor(9.0))
    basis = read_basis(fit_wavelets(data, seed=2))
    basis.load_state_dict(saved.state_dict())
    assert basis.checksum == saved.checksum


CONVERSIONS = {
    "bfloat16": lambda v: v.bfloat16() if v.is_floating_point() else v,
    "float16": lambda v: v.half() if v.is_floating_point() else v,
    "float64": lambda v: v.double(),
    "mean": lambda v: (v + v + v) / 3,
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_converted_checkpoint_of_the_same_basis_loads(conversion):
    basis, x = fit_product(1), torch.randn(120, 2)
    expected = basis.analyze(x)
    state = {k: CONVERSIONS[conversion](v) for k, v in basis.state_dict().items()}
    basis.load_state_dict(state)
    assert_close(basis.analyze(x), expected)


@pytest.mark.parametrize("conversion", ["bfloat16", "float16"])
def test_rounded_checkpoint_of_another_fit_raises(conversion):
    state = fit_product(2).state_dict()
    state = {k: CONVERSIONS[conversion](v) for k, v in state.items()}
    with pytest.raises(ValueError, match="not orthogonal"):
        fit_product(1).load_state_dict(state)


def test_average_of_two_fits_raises():
    basis, other = fit_product(1), fit_product(2).state_dict()
    state = basis.state_dict()
    state["wavelet_weight_1"].lerp_(other["wavelet_weight_1"], 0.5)
    with pytest.raises(ValueError, match="not orthogonal"):
        basis.load_state_dict(state)


@pytest.mark.parametrize("fit", [fit_product, fit_batch])
def test_pickle_keeps_the_wavelets_and_the_edges(fit):
    basis = fit(1)
    restored = pickle.loads(pickle.dumps(basis))
    x = torch.randn(basis.num_nodes, 2)
    assert_close(restored.state_dict(), basis.state_dict(), atol=0, rtol=0)
    assert_close(restored.is_father, basis.is_father)
    assert_close(restored.filter(x, torch.cos), basis.filter(x, torch.cos))


def test_load_raises_on_invalid_basis():
    basis = fit_product(1)
    state = basis.state_dict()
    state["wavelet_index_1"] += 5
    with pytest.raises(ValueError, match="corrupted"):
        basis.load_state_dict(state)
    del state["wavelet_level_0"]
    with pytest.raises(RuntimeError, match=r"Missing.*wavelet_level_0"):
        basis.load_state_dict(state)
    assert_close(basis.state_dict(), fit_product(1).state_dict())


@pytest.mark.parametrize("filter", FILTERS)
def test_released_checkpoint_gives_its_outputs(filter):
    model, again = (build_model(fit_released_product(), filter) for _ in range(2))
    with pytest.warns(UserWarning, match="refitted"):
        model.load_state_dict(RELEASED[filter]["state"])
    again.load_state_dict(model.state_dict())
    for loaded in model, again:
        assert_close(loaded.conv(RELEASED["x"], loaded.basis), RELEASED[filter]["y"])


@pytest.mark.parametrize("filter", FILTERS)
def test_released_layer_reports_a_basis_of_the_new_fit(filter):
    model = build_model(fit_released_product(), filter)
    state = RELEASED[filter]["state"]
    model.conv.load_state_dict({k.removeprefix("conv."): v for k, v in state.items()})
    context = pytest.warns if filter == "spectral" else pytest.raises
    with context(
        UserWarning if filter == "spectral" else ValueError, match="diffusion"
    ):
        model.conv(RELEASED["x"], model.basis)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("node_classifier", WaveletNodeClassifier),
        ("graph_classifier", WaveletGraphClassifier),
    ],
)
def test_released_classifiers_give_their_outputs(name, kind):
    model = kind(3, 4, 2, 2).eval()
    basis = read_basis(Data(**RELEASED["edge_attr_data"]))
    model.load_state_dict(RELEASED[name]["state"])
    assert_close(model(RELEASED["node_x"], basis), RELEASED[name]["y"])
