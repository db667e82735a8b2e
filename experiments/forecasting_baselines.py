"""STID and Graph WaveNet, written from their papers, for five-minute steps.

Both are called as ``ProductForecaster`` is, on ``x [batch, 12, nodes, 1]``.
"""

import torch
import torch.nn.functional as F
from torch.nn import Dropout, Embedding, Linear, ModuleList, ReLU, Sequential

STEPS = 12
STEPS_PER_DAY = 288


class STID(torch.nn.Module):
    """Shao et al., 2022: node and calendar embeddings, and residual MLPs."""

    def __init__(self, node_count, channels=32):
        super().__init__()
        width = 4 * channels
        self.embed = Linear(STEPS, channels)
        self.head = Linear(width, STEPS)
        self.node = Embedding(node_count, channels)
        self.time_of_day = Embedding(STEPS_PER_DAY, channels)
        self.weekday = Embedding(7, channels)
        for embedding in (self.node, self.time_of_day, self.weekday):
            torch.nn.init.xavier_uniform_(embedding.weight)
        self.blocks = ModuleList(
            Sequential(
                Linear(width, width), ReLU(), Dropout(0.15), Linear(width, width)
            )
            for _ in range(3)
        )

    def forward(self, x, time):
        parts = (
            self.embed(x[..., 0].mT),
            self.node.weight,
            self.time_of_day(time[:, None] % STEPS_PER_DAY),
            self.weekday(time[:, None] // STEPS_PER_DAY % 7),
        )
        h = torch.cat(torch.broadcast_tensors(*parts), -1)
        for block in self.blocks:
            h = h + block(h)
        return self.head(h).mT[..., None]


class GraphWaveNet(torch.nn.Module):
    """Wu et al., 2019: gated dilated convolutions, each followed by two diffusion steps
    along the roads, against them, and on a learned graph."""

    DILATIONS = (1, 2) * 4

    def __init__(self, adjacency, channels=32):
        super().__init__()
        transitions = torch.stack([adjacency, adjacency.t()])
        self.register_buffer("transitions", F.normalize(transitions, p=1, dim=-1))
        self.source = Embedding(len(adjacency), 10)
        self.target = Embedding(len(adjacency), 10)
        self.embed = Linear(2, channels)
        depth = len(self.DILATIONS)
        # Only the skip connection reads the last layer, so it needs no diffusion.
        self.blocks = torch.nn.ModuleDict(
            {
                "gates": ModuleList(
                    Linear(2 * channels, 2 * channels) for _ in range(depth)
                ),
                "diffusions": ModuleList(
                    Sequential(Linear(7 * channels, channels), Dropout(0.3))
                    for _ in range(depth - 1)
                ),
                "skip": Sequential(
                    Linear(depth * channels, 256), ReLU(), Linear(256, 512), ReLU()
                ),
            }
        )
        self.norms = ModuleList(
            torch.nn.BatchNorm1d(channels) for _ in range(depth - 1)
        )
        self.head = Linear(512, STEPS)

    def forward(self, x, time):
        learned = (self.source.weight @ self.target.weight.t()).relu().softmax(1)
        shifts = torch.cat([self.transitions, learned[None]])
        shifts = torch.cat([shifts, shifts @ shifts])
        steps = time[:, None] + torch.arange(1 - STEPS, 1, device=x.device)
        phase = (steps % STEPS_PER_DAY / STEPS_PER_DAY)[..., None, None].expand_as(x)
        features = torch.cat([x, phase], -1).permute(2, 0, 1, 3)
        h = self.embed(F.pad(features, (0, 0, 1, 0)))  # [nodes, batch, 13, channels]
        skips = []
        for i, dilation in enumerate(self.DILATIONS):
            pairs = torch.cat([h[:, :, :-dilation], h[:, :, dilation:]], -1)
            value, gate = self.blocks["gates"][i](pairs).chunk(2, -1)
            z = value.contiguous().tanh() * gate.contiguous().sigmoid()
            skips.append(z[:, :, -1])
            if i < len(self.norms):
                hops = (shifts @ z.flatten(1)).view(-1, *z.shape)
                z = self.blocks["diffusions"][i](torch.cat([z, *hops], -1))
                h = self.norms[i]((z + h[:, :, dilation:]).flatten(0, 2)).view_as(z)
        y = self.head(self.blocks["skip"](torch.cat(skips, -1)))
        return y.permute(1, 2, 0)[..., None]
