"""The stored forms of the models."""

from typing import Any

from torch.nn import Linear

_FORMAT_3_MAX_PATCHES = 8  # bounds the sizes that resize_forecaster sets


def migrate_forecaster(state: dict[str, Any]) -> dict[str, Any]:
    """Add the options that a ``ProductForecaster`` of format 2 lacks."""
    return state | {"dynamic_graph": False, "quantiles": None}


def resize_forecaster(model: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Give a ``ProductForecaster`` the sizes of a state dict of format 2 or 3.

    In format 2, the hidden size of each MLP and the output size of ``embed_known`` grew
    with the number of patches without a bound.
    """
    width = model.head.in_features
    bottleneck = min(width, _FORMAT_3_MAX_PATCHES * model.embed_patch.out_features)
    stored = state_dict.get(f"{prefix}blocks.0.mlp.0.weight")
    shape: Any = getattr(stored, "shape", None)
    if shape not in [(2 * width, width), (2 * bottleneck, width)]:
        return
    hidden_size = shape[0]
    for block in model.blocks:
        _resize_linear(block.mlp[0], width, hidden_size)
        _resize_linear(block.mlp[-1], hidden_size, width)
    if hasattr(model, "embed_known"):
        known_size = model.embed_known.in_features
        _resize_linear(model.embed_known, known_size, hidden_size // 2)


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
