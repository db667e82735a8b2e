"""The aggregation in standard torch operators, which are differentiable to any order.

The edges are those of the factor: each message holds all fibers.
"""

from torch import Tensor
from torch.nn import functional
from torch_geometric.utils import scatter, softmax

from torch_geometric_product.ops.aggregate.aggregation import Aggregation, Operands


def evaluate(aggregation: Aggregation, operands: Operands) -> Tensor:
    x, edge_attr, _, _, edge_index = operands
    heads = aggregation.heads
    x = x.movedim(1, 0)  # tensors are [nodes or edges, outer, inner, heads, channels]
    edge: Tensor | float = 0.0
    if edge_attr is not None:
        edge = edge_attr.unflatten(1, (1, 1, heads, aggregation.get_edge_channels()))
    value = x[..., x.size(3) - heads * aggregation.value_channels :]
    message = _gather_heads(value, edge_index[0], heads)
    if aggregation.message == "relu":
        message = (message + edge).relu()
    elif aggregation.message == "multiply":
        message = message * edge
    elif aggregation.message == "dot":
        message = message + edge
    if aggregation.key_channels:
        message = message * _compute_weights(aggregation, operands, edge)
    y = scatter(message, edge_index[1], dim_size=x.size(0), reduce=aggregation.reduce)
    return y.flatten(3).movedim(0, 1).contiguous()


def _compute_weights(
    aggregation: Aggregation, operands: Operands, edge: Tensor | float
) -> Tensor:
    x, _, scale, keep, edge_index = operands
    heads = aggregation.heads
    x = x.movedim(1, 0)
    width = heads * aggregation.key_channels
    query = _gather_heads(x[..., :width], edge_index[1], heads)
    key = _gather_heads(x[..., width : 2 * width], edge_index[0], heads) + edge
    if aggregation.message == "dot":
        term = query * key
    else:
        term = functional.leaky_relu(query + key, aggregation.negative_slope)
    assert scale is not None
    score = (term * scale.view(heads, -1)).sum(4)
    weight = softmax(score, edge_index[1], num_nodes=x.size(0))
    if keep is not None:
        weight = weight * keep.movedim(2, 0) * aggregation.get_keep_scale()
    return weight.unsqueeze(4)


def _gather_heads(x: Tensor, index: Tensor, heads: int) -> Tensor:
    rows = x.contiguous().index_select(0, index)
    return rows.unflatten(3, (heads, x.size(3) // heads))
