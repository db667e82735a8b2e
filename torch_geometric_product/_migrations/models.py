"""The stored forms of the models."""

from typing import Any

from torch.nn import Linear


def migrate_forecaster(state: dict[str, Any]) -> dict[str, Any]:
    """Add the options that a ``ProductForecaster`` of format 2 lacks."""
    return state | {"dynamic_graph": False, "quantiles": None}


def widen_forecaster(model: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Give a ``ProductForecaster`` the sizes of a state dict of format 2.

    There, the hidden size of each MLP and the output size of ``embed_known`` grew with
    the number of patches without a bound.
    """
    width = model.head.in_features
    stored = state_dict.get(f"{prefix}blocks.0.mlp.0.weight")
    if getattr(stored, "shape", None) != (2 * width, width):
        return
    for block in model.blocks:
        _resize_linear(block.mlp[0], width, 2 * width)
        _resize_linear(block.mlp[-1], 2 * width, width)
    if hasattr(model, "embed_known"):
        _resize_linear(model.embed_known, model.embed_known.in_features, width)


def _resize_linear(linear: Linear, in_features: int, out_features: int) -> None:
    """Resize the parameters in place, so that an existing optimizer still has them."""
    if linear.weight.shape == (out_features, in_features):
        return
    linear.in_features = in_features
    linear.out_features = out_features
    linear.zero_grad()
    linear.weight.data = linear.weight.new_zeros(out_features, in_features)
    if linear.bias is not None:
        linear.bias.data = linear.bias.new_zeros(out_features)
