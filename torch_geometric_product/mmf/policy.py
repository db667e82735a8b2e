"""The graph network that chooses which coordinates to rotate."""

import math
import zlib

import torch
from torch import Tensor, nn
from torch_geometric.nn import MLP, GraphConv

from torch_geometric_product._serialization import Serializable
from torch_geometric_product._validation import validate_integer
from torch_geometric_product.mmf import storage
from torch_geometric_product.mmf.environment import Observation

_HIDDEN_CHANNELS = 16
# The untrained policy follows the greedy search loosely: it favors a pivot of low
# rank, and a partner that the searches propose and that has a low rank.
_PIVOT_PRIOR = [-2.0, -1.0, 0.0, 0.0, 0.0, 0.0]
_PARTNER_PRIOR = [1.5, 1.5, 1.5, -1.0, -1.0, 0.0, 0.0, 0.0]


class MMFPolicy(Serializable, nn.Module):
    """A GNN that selects the coordinates of each rotation: a pivot, then partners.

    Two :class:`~torch_geometric.nn.conv.GraphConv` layers embed the coordinates. A
    score is a linear function of a candidate's features plus an MLP of features and
    embeddings. Nothing depends on the matrix's size or on k, so a policy trained by
    ``fit_mmf(matrix, select="policy")`` can be passed as ``select`` for any other.

    Args:
        seed: The seed of the initial weights.

    Example:
        >>> from torch_geometric_product import fit_mmf
        >>> policy = fit_mmf(torch.eye(6) + 1, select="policy", episodes=8).policy
        >>> fit_mmf(torch.eye(9) + 1, select=policy, episodes=8).rewards.shape
        torch.Size([1, 8])
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        pivot = len(_PIVOT_PRIOR)
        partner = len(_PARTNER_PRIOR)
        hidden = _HIDDEN_CHANNELS
        # The layers' own initializers would advance the global generator.
        with torch.device("meta"):
            self.convs = nn.ModuleList(GraphConv(i, hidden) for i in (pivot, hidden))
            self.pivot_mlp, self.partner_mlp = (
                MLP([in_channels, hidden, 1], act="tanh", norm=None)
                for in_channels in (hidden, 2 * hidden + partner)
            )
            self.pivot_weight = nn.Parameter(torch.empty(pivot))
            self.partner_weight = nn.Parameter(torch.empty(partner))
        self.to_empty(device="cpu").float()
        self.reset_parameters(seed)

    @torch.no_grad()
    def reset_parameters(self, seed: int = 0) -> None:
        seed = validate_integer(seed, "seed", maximum=2**63 - 1)
        generator = torch.Generator().manual_seed(seed)
        for weight in self.parameters():
            bound = 1 / math.sqrt(weight.size(-1))
            weight.uniform_(-bound, bound, generator=generator)
        self.pivot_weight.copy_(torch.tensor(_PIVOT_PRIOR))
        self.partner_weight.copy_(torch.tensor(_PARTNER_PRIOR))

    def forward(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """Return the pivots' logits ``[E, m]`` and embeddings ``[E, m, 16]``."""
        x, edge_index, edge_weight = observation
        hidden = x.flatten(0, 1)
        for conv in self.convs:
            hidden = conv(hidden, edge_index, edge_weight).tanh()
        hidden = hidden.unflatten(0, x.shape[:2])
        return x @ self.pivot_weight + self.pivot_mlp(hidden)[..., 0], hidden

    def compute_partner_logits(
        self, members: Tensor, candidates: Tensor, x: Tensor
    ) -> Tensor:
        """Return logits ``[E, c]`` from embeddings and the candidates' features.

        :meta private:
        """
        context = members.mean(1, keepdim=True).expand_as(candidates)
        joined = torch.cat([context, candidates, x], -1)
        return x @ self.partner_weight + self.partner_mlp(joined)[..., 0]

    def save(self, file: storage.File) -> None:
        """Write a file that ``torch.load(file, weights_only=True)`` can read."""
        storage.write_file(file, "MMFPolicy", {"weights": dict(self.state_dict())})

    @classmethod
    def load(cls, file: storage.File) -> MMFPolicy:
        """Read a file from :meth:`save`. A corrupted file raises ``ValueError``."""
        fields = storage.read_file(file, "MMFPolicy", ["weights"])
        return cls._from_weights(fields["weights"])

    @classmethod
    def _from_weights(cls, weights: dict[str, Tensor]) -> MMFPolicy:
        policy = cls()
        try:
            policy.load_state_dict(weights)
        except (RuntimeError, TypeError, AttributeError) as error:
            raise ValueError(
                "file is corrupted: its weights do not match MMFPolicy; save it again"
            ) from error
        if not all(weight.isfinite().all() for weight in policy.parameters()):
            raise ValueError("file is corrupted: its weights are not finite")
        return policy

    def __repr__(self) -> str:
        # PyG detects a changed pre_transform only by its repr.
        weights = nn.utils.parameters_to_vector(self.parameters()).float()
        return f"MMFPolicy(checksum={zlib.crc32(weights.numpy(force=True)):08x})"
