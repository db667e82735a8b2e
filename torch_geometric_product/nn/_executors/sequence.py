"""Runs an ``AxisModule``, in the order in which its factor's edges visit the nodes."""

from torch import Tensor
from torch.nn import Module

from torch_geometric_product.nn._executors.base import Executor
from torch_geometric_product.nn.axis_module import AxisModule
from torch_geometric_product.product.adjacency import Adjacency
from torch_geometric_product.product.domains.base import Domain


class SequenceExecutor(Executor):
    @staticmethod
    def supports(conv: Module) -> bool:
        return isinstance(conv, AxisModule)

    def run(self, domain: Domain, x: Tensor, axis: int) -> Tensor:
        def run_module(z: Tensor, adjacency: Adjacency, dim: int) -> Tensor:
            if adjacency.label_fibers is not None or axis == domain.num_factors:
                raise ValueError(
                    "AxisModule needs fibers of equal length, which the edge_index "
                    "call, a subgraph, a batch of products and off-axis edges do not "
                    "have; use it for a factor of a complete ProductGraph"
                )
            if adjacency.rank is None:
                return self.conv(z, dim)
            sequences = z.index_select(dim, adjacency.rank.argsort())
            return self.conv(sequences, dim).index_select(dim, adjacency.rank)

        return domain.map_fibers(run_module, x, axis)
