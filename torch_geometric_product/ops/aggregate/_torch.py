"""The aggregation in standard torch operators, which are differentiable to any order.

Tensors are ``[nodes or edges, outer_size, inner_size, heads, channels]``, so that a
message along one edge of the factor holds all fibers.
"""

from torch import Tensor
from torch.nn import functional
from torch_geometric.utils import scatter, softmax

from torch_geometric_product.ops.aggregate.aggregation import Aggregation, Operands


def evaluate(aggregation: Aggregation, operands: Operands) -> Tensor:
    x, edge, _, _, (source, target) = operands
    heads = aggregation.heads
    if edge is not None:
        edge = edge.unflatten(1, (1, 1, heads, aggregation.get_edge_channels()))
    if aggregation.key_channels:
        message = _compute_attention_messages(aggregation, operands, edge)
    else:
        message = _gather_heads(x, source, heads)
        if edge is not None and aggregation.message == "relu":
            message = (message + edge).relu()
        elif edge is not None and aggregation.message == "multiply":
            message = message * edge
    y = scatter(message, target, dim_size=x.size(1), reduce=aggregation.reduce)
    return y.flatten(3).movedim(0, 1).contiguous()


def _compute_attention_messages(
    aggregation: Aggregation, operands: Operands, edge: Tensor | None
) -> Tensor:
    x, _, scale, keep, (source, target) = operands
    assert scale is not None
    heads = aggregation.heads
    key_size = heads * aggregation.key_channels
    query, key, value = x.split([key_size, key_size, x.size(3) - 2 * key_size], 3)
    query = _gather_heads(query, target, heads)
    key = _gather_heads(key, source, heads)
    if value.size(3):
        value = _gather_heads(value, source, heads)
    else:
        value = key
    if edge is not None:
        key = key + edge
    if aggregation.message == "dot":
        term = query * key
        if edge is not None:
            value = value + edge
    else:
        term = functional.leaky_relu(query + key, aggregation.negative_slope)
    score = (term * scale.view(heads, -1)).sum(4)
    weight = softmax(score, target, num_nodes=x.size(1))
    if keep is not None:
        weight = weight * keep.movedim(2, 0) * aggregation.get_keep_scale()
    return weight.unsqueeze(4) * value


def _gather_heads(x: Tensor, index: Tensor, heads: int) -> Tensor:
    rows = x.movedim(1, 0).contiguous().index_select(0, index)
    return rows.unflatten(3, (heads, x.size(3) // heads))
