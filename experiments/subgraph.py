"""Compares GINE and a subgraph network, with and without random-walk encodings.

    python -m experiments.subgraph DATA zinc --minutes 20
    python -m experiments.subgraph DATA brec

`zinc` trains each model for the same CPU time, and reports its test MAE at the best
validation MAE. `brec` counts the pairs of graphs that each untrained model separates.
"""

import copy
import math
import time

import numpy as np
import torch
from torch.nn import Linear, Module, ModuleList, functional
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GINEConv, global_add_pool
from torch_geometric.utils import to_dense_adj
from tqdm import tqdm

from examples.subgraph import SubgraphGNN
from experiments import runner

ATOM_COUNT = 28
BOND_COUNT = 4
WALK_LENGTH = 20
BREC_CATEGORIES = {
    "Basic": 60,
    "Regular": 100,
    "Extension": 100,
    "CFI": 100,
    "4-vertex": 20,
    "Distance-regular": 20,
}
MODELS = {
    "GINE": {"is_subgraph": False, "has_encodings": False},
    "GINE + encodings": {"is_subgraph": False, "has_encodings": True},
    "Subgraph": {"is_subgraph": True, "has_encodings": False},
    "Subgraph + encodings": {"is_subgraph": True, "has_encodings": True},
}


class GINE(Module):
    """The residual layers and the readout of ``SubgraphGNN``, on the graph itself."""

    def __init__(self, in_channels, edge_dim, out_channels, channels=32, num_layers=4):
        super().__init__()
        self.embed = Linear(in_channels, channels)
        self.convs = ModuleList(
            GINEConv(MLP([channels] * 3), edge_dim=edge_dim) for _ in range(num_layers)
        )
        self.readout = MLP([channels, channels], plain_last=False)
        self.head = MLP([channels, channels, out_channels], norm=None)

    def forward(self, data):
        x = self.embed(data.x)
        for conv in self.convs:
            x = x + conv(x, data.edge_index, data.edge_attr)
        return self.head(global_add_pool(self.readout(x), data.batch, data.num_graphs))


def create_model(is_subgraph, in_channels, **options):
    model_type = SubgraphGNN if is_subgraph else GINE
    return model_type(in_channels, BOND_COUNT, **options)


def load_graphs(directory, name):
    """Return the graphs, with one-hot atoms and bonds, and all arrays of the file."""
    arrays = dict(np.load(directory / "Subgraph" / f"{name}.npz"))
    node_counts = arrays["num_nodes"].tolist()
    bond_counts = arrays["num_bonds"].tolist()

    def read_one_hot(key, counts, class_count):
        labels = arrays.get(key, np.zeros(sum(counts))).astype(np.int64).ravel()
        return torch.eye(class_count)[labels].split(counts)

    columns = (
        read_one_hot("x", node_counts, ATOM_COUNT),
        torch.from_numpy(arrays["bonds"].astype(np.int64)).split(bond_counts, 1),
        read_one_hot("bond_attr", bond_counts, BOND_COUNT),
        torch.tensor(arrays.get("y", np.zeros(len(node_counts))))
        .float()
        .view(-1, 1, 1),
    )
    graphs = [
        Data(x, torch.cat([bonds, bonds.flip(0)], 1), attr.repeat(2, 1), y)
        for x, bonds, attr, y in zip(*columns, strict=True)
    ]
    return graphs, arrays


def add_encodings(data):
    """Append each node's return probabilities, computed in the dtype of ``data.x``."""
    adjacency = to_dense_adj(data.edge_index, max_num_nodes=data.num_nodes)[0]
    adjacency = adjacency.to(data.x.dtype)
    power = transition = adjacency / adjacency.sum(1, keepdim=True).clamp(min=1)
    columns = [data.x]
    for _ in range(WALK_LENGTH):
        columns.append(power.diagonal().unsqueeze(1))
        power = power @ transition
    return copy.copy(data).update({"x": torch.cat(columns, 1)})


def load_zinc(directory, has_encodings):
    """Return the three splits, with encodings standardized on the training set."""
    graphs, arrays = load_graphs(directory, "zinc12k")
    if has_encodings:
        graphs = list(map(add_encodings, graphs))
        walks = torch.cat([graphs[i].x[:, ATOM_COUNT:] for i in arrays["train"]])
        std, mean = torch.std_mean(walks, dim=0)
        for data in graphs:
            data.x[:, ATOM_COUNT:].sub_(mean).div_(std.clamp(min=1e-6))
    return [[graphs[i] for i in arrays[split]] for split in ("train", "val", "test")]


@torch.no_grad()
def compute_mae(model, graphs):
    model.eval()
    errors = [model(data) - data.y for data in DataLoader(graphs, 128)]
    return float(torch.cat(errors).abs().mean())


def train_for_duration(model, splits, seconds, max_lr):
    """Train for ``seconds`` of CPU time, excluding validation."""
    training, validation, test = splits
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model(Batch.from_data_list(training[:2])).sum().backward()  # compiles the kernels
    best_error = math.inf
    best_state = None
    elapsed = 0.0
    step_count = 0
    loader = DataLoader(training, 32, shuffle=True)
    while elapsed < seconds:
        model.train()
        start = time.process_time() - elapsed
        for data in loader:
            runner.set_one_cycle_lr(optimizer, max_lr, elapsed / seconds)
            optimizer.zero_grad()
            functional.l1_loss(model(data), data.y).backward()
            optimizer.step()
            step_count += 1
            elapsed = time.process_time() - start
            if elapsed >= seconds:
                break
        error = compute_mae(model, validation)
        if error < best_error:
            best_error = error
            best_state = copy.deepcopy(model.state_dict())
    if best_state is None:
        raise FloatingPointError("no validation error was finite; lower --lr")
    model.load_state_dict(best_state)
    return {
        "validation": best_error,
        "test": compute_mae(model, test),
        "epochs": step_count / len(loader),
    }


def run_zinc(args):
    def train(_, is_subgraph, has_encodings, *, channels, seconds, max_lr):
        splits = load_zinc(args.data, has_encodings)
        in_channels = splits[0][0].num_features
        model = create_model(
            is_subgraph, in_channels, out_channels=1, channels=channels
        )
        return train_for_duration(model, splits, seconds, max_lr)

    torch.set_num_threads(1)  # spinning threads would count as CPU time
    settings = {"seconds": 60 * args.minutes, "max_lr": args.lr}
    grid = [settings | {"channels": channels} for channels in args.channels]
    results = runner.tune_and_repeat(
        args.output / "zinc", train, MODELS, grid, args.runs
    )
    columns = {
        "validation MAE": ("validation", 3),
        "test MAE": ("test", 3),
        "epochs": ("epochs", 1),
    }
    print(runner.format_table("ZINC", results, columns))


def relabel_nodes(data):
    shuffled = data.subgraph(torch.randperm(data.num_nodes))
    return shuffled.edge_subgraph(torch.randperm(data.num_edges))


@torch.no_grad()
def compare_pair(model, first, second, has_encodings):
    """Return the relative distances from ``first`` to ``second`` and to a relabeling.

    The relabeling is the control: its distance is the rounding error.
    """
    outputs = []
    for data in first, second, relabel_nodes(first):
        data = copy.copy(data).apply(torch.Tensor.double, "x", "edge_attr")
        if has_encodings:
            data = add_encodings(data)
        outputs.append(model(Batch.from_data_list([data])))
    return [float((y - outputs[0]).norm() / outputs[0].norm()) for y in outputs[1:]]


def run_brec(args, threshold=1e-11):
    graphs, _ = load_graphs(args.data, "brec")
    pairs = list(zip(graphs[::2], graphs[1::2], strict=True))

    def count_separated(_, is_subgraph, has_encodings):
        in_channels = ATOM_COUNT + WALK_LENGTH * has_encodings
        options = {"out_channels": 16, "channels": 16, "num_layers": 8}
        model = create_model(is_subgraph, in_channels, **options).double().eval()
        progress = tqdm(pairs, leave=False, disable=None)
        rows = [compare_pair(model, *pair, has_encodings) for pair in progress]
        distance, control = torch.tensor(rows, dtype=torch.float64).unbind(1)
        groups = (distance > threshold).split(list(BREC_CATEGORIES.values()))
        counts = dict(zip(BREC_CATEGORIES, (int(g.sum()) for g in groups), strict=True))
        return counts | {
            "Total": sum(counts.values()),
            "Control": int((control > threshold).sum()),
            "largest_control_distance": float(control.max()),
        }

    results = [
        runner.run_cached(args.output / "brec", name, seed, count_separated, **settings)
        for name, settings in MODELS.items()
        for seed in range(args.runs)
    ]
    columns = {key: (key, 0) for key in (*BREC_CATEGORIES, "Total", "Control")}
    print(runner.format_table("BREC", results, columns))


def main(argv=None):
    tasks = {"zinc": run_zinc, "brec": run_brec}
    parser = runner.build_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--minutes", type=float, default=20, help="CPU time of a run")
    parser.add_argument("--lr", type=float, default=3e-3, help="the peak learning rate")
    parser.add_argument(
        "--channels",
        type=runner.parse_positive_int,
        nargs="+",
        default=[32, 96],
        help="the widths, of which validation selects one for each model",
    )
    args = parser.parse_args(argv)
    tasks[args.task](args)


if __name__ == "__main__":
    main()
