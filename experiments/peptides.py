"""Measures what a wavelet branch adds to GINE on Peptides-func, a long-range task.

    python -m experiments.peptides DATA [--epochs 100 --channels 128 --device cuda]

Both networks have the official split and one training protocol. The one without
wavelets is wider, so that it has at least as many parameters. The defaults suit one CPU
core.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score
from torch_geometric.data import Data
from tqdm import tqdm

from experiments import molecules, runner, wavelet_utils
from torch_geometric_product.transforms import MMFWavelets

MODELS = {
    "GINE": {"basis": None, "local": True},
    "wavelets and GINE": {"basis": "default", "local": True, "smoothing": 20.0},
}
EPOCHS = 16
BATCH_SIZE = 32
ENTRIES_PER_NODE = 16


class PeptidesTask:
    """Ten binary labels for each peptide, scored by their mean average precision."""

    metric = "test AP, %", 1
    compute_loss = staticmethod(F.binary_cross_entropy_with_logits)

    def __init__(self, directory, transform):
        with np.load(directory / "Peptides/peptides_func.npz") as file:
            keys = "x", "bonds", "bond_attr", "y", "num_nodes", "num_bonds"
            x, bonds, attr, y, nodes, edges = (
                torch.tensor(file[k].astype(int)) for k in keys
            )
            self.index = [file[key] for key in ("train", "val", "test")]
        self.out_channels = y.size(1)
        nodes = nodes.tolist()
        edges = edges.tolist()
        parts = (
            encode_values(x).split(nodes),
            bonds.split(edges, 1),
            encode_values(attr).split(edges),
            y,
        )
        graphs = [
            Data(
                x,
                torch.cat([bonds, bonds.flip(0)], 1),
                attr.repeat(2, 1),
                y[None].float(),
            )
            for x, bonds, attr, y in zip(*parts, strict=True)
        ]
        self.graphs = [transform(g) for g in tqdm(graphs, leave=False, disable=None)]

    def split_graphs(self, _seed):
        return [[self.graphs[i] for i in part] for part in self.index]

    def compute_error(self, out, y):
        return 100 - self.compute_score(out, y)

    def compute_score(self, out, y):
        return 100 * float(average_precision_score(y, out))


def encode_values(columns):
    """Return a one-hot encoding of the values that occur in each column."""
    return torch.cat([c[:, None] == c.unique() for c in columns.t()], dim=1).float()


def main(argv=None):
    parser = wavelet_utils.build_parser(__doc__)
    parser.add_argument("--channels", type=runner.parse_positive_int, default=48)
    args = parser.parse_args(argv)
    task = PeptidesTask(args.data, MMFWavelets(entries_per_node=ENTRIES_PER_NODE))
    directory = args.output / "peptides" / molecules.compute_task_checksum(task)
    build = functools.partial(
        molecules.build_model, task.graphs[0], out_channels=task.out_channels
    )
    count = wavelet_utils.count_parameters(
        build(args.channels, **MODELS["wavelets and GINE"])
    )
    fit = functools.partial(molecules.train, task, args.device)
    results = []
    protocol = {"epochs": args.epochs or EPOCHS, "batch_size": BATCH_SIZE}
    for seed in range(args.runs):
        for name, model in MODELS.items():
            channels = wavelet_utils.match_parameter_count(
                functools.partial(build, **model), count
            )
            settings = {**model, **protocol, "channels": channels}
            results.append(runner.run_cached(directory, name, seed, fit, **settings))
    print(molecules.format_results("Peptides-func", task, results))


if __name__ == "__main__":
    main()
