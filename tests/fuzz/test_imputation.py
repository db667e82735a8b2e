"""Any input to the Fourier basis and the imputer gives a result or a clear error."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.fuzz.mutation import MUTATORS
from torch_geometric_product import Factor, FourierBasis, ProductGraph
from torch_geometric_product.models import ProductImputer


@settings(max_examples=100)
@given(MUTATORS, st.sampled_from(["sym", None]))
def test_graphs(mutator, normalization):
    arguments = mutator.mutate_one(
        edge_index=torch.tensor([[0, 1, 2, 2, 4], [1, 2, 0, 2, 1]]),
        edge_weight=torch.arange(5.0),
    )
    with mutator.allow_validation_error("edge_", "graph", "weight", "the factor"):
        graph = ProductGraph(Factor(**arguments, num_nodes=6), Factor.path(2))
        basis = FourierBasis.from_product(graph, normalization)
        vectors = basis.synthesize(torch.eye(12))
        assert_close(vectors.T @ vectors, torch.eye(12))
        assert (basis.frequency >= 0).all()


@settings(max_examples=150)
@given(MUTATORS)
def test_interpolate(mutator):
    basis = FourierBasis.from_product(ProductGraph.grid(3, 4))
    arguments = mutator.mutate_one(
        y=torch.arange(24.0).view(12, 2),
        mask=torch.arange(12) % 3 == 0,
        response=torch.add,
        rtol=1e-4,
    )
    with mutator.allow_validation_error(*arguments, "x"):
        assert basis.interpolate(**arguments).isfinite().all()


@settings(max_examples=60)
@given(MUTATORS, st.sampled_from([None, Factor.cycle(3)]))
def test_imputer(mutator, graph):
    series = torch.arange(36.0).view(12, 3).sin()
    series[4, :2] = torch.nan
    arguments = mutator.mutate_one(series=series, seed=0, new_series=series)
    new_series = arguments.pop("new_series")
    with mutator.allow_validation_error(*arguments):
        imputer = ProductImputer(graph).fit(**arguments, progress=False)
        filled = torch.as_tensor(imputer(new_series))
        assert not filled.isnan().any()
