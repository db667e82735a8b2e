"""Compares wavelets with other long-range mechanisms on Peptides-func.

    python -m experiments.peptides_controls DATA [--minutes 30] [--num-layers 3 6]

All models are one GINE network, trained for the same CPU time with Muon on its square
matrices and AdamW on the rest. An option with several values is searched with seed 0,
and the setting with the best validation AP runs with all seeds. An interrupted
experiment resumes.
"""

import functools
import itertools
import time

import torch
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINEConv
from torch_geometric.transforms import AddRandomWalkPE, Compose
from torch_geometric.utils import scatter

from experiments import molecules, runner, wavelet_utils
from experiments.forecasting import MuonAdamW
from experiments.peptides import BATCH_SIZE, PeptidesTask
from torch_geometric_product import WaveletBasis
from torch_geometric_product.models import WaveletGraphClassifier
from torch_geometric_product.transforms import AddWaveletPE, MMFWavelets

MODELS = {
    "GINE": "none",
    "GINE with a global mean": "mean",
    "GINE with random-walk encodings": "random_walk",
    "GINE with Laplacian encodings": "laplacian",
    "wavelets and GINE": "wavelets",
}
DEFAULTS = {
    "channels": 64,
    "num_layers": 3,
    "dropout": 0.1,
    "lr_scale": 1.0,
    "encoding_size": 16,
    "smoothing": 20.0,
    "entries_per_node": 16,
}
SHARED_OPTIONS = ["channels", "num_layers", "dropout", "lr_scale"]
OWN_OPTIONS = {
    "random_walk": ["encoding_size"],
    "laplacian": ["encoding_size"],
    "wavelets": ["smoothing", "entries_per_node"],
}
VALIDATION_COUNT = 20  # in each run; they do not count toward its budget


class GlobalMeanConv(torch.nn.Module):
    """Replaces the filter of a ``WaveletConv`` by the mean over each graph."""

    def __init__(self, conv):
        super().__init__()
        self.local_conv = conv.local_conv
        self.linear = torch.nn.Linear(conv.in_channels, conv.out_channels)

    def forward(self, x, edge_index, edge_attr, basis):
        """``basis`` holds the graph index of each node."""
        mean = self.linear(scatter(x, basis, reduce="mean"))
        return mean[basis] + self.local_conv(x, edge_index, edge_attr)


class Network(torch.nn.Module):
    """``WaveletGraphClassifier`` with one of the mechanisms in ``MODELS``."""

    def __init__(self, task, mechanism, *, channels, encoding_size=0, **options):
        super().__init__()
        self.mechanism = mechanism
        self.encoding_norm = torch.nn.BatchNorm1d(encoding_size)
        graph = task.graphs[0]
        self.classifier = WaveletGraphClassifier(
            in_channels=graph.num_features + encoding_size,
            hidden_channels=channels,
            out_channels=task.out_channels,
            aggr="mean",
            local_conv=lambda *sizes: GINEConv(
                torch.nn.Linear(*sizes), edge_dim=graph.num_edge_features
            ),
            **options,
        )
        if mechanism == "mean":
            convs = map(GlobalMeanConv, self.classifier.convs)
            self.classifier.convs = torch.nn.ModuleList(convs)
        elif mechanism != "wavelets":
            wavelet_utils.remove_wavelet_branch(self.classifier)

    @property
    def blocks(self):
        """The square matrices, which ``MuonAdamW`` gives to Muon."""
        matrices = (p for p in self.parameters() if p.dim() == 2)
        return torch.nn.ParameterList(p for p in matrices if p.size(0) == p.size(1))

    def forward(self, batch):
        x = batch.x
        if "encoding" in batch:
            encoding = batch.encoding
            if self.training and self.mechanism == "laplacian":  # signs are arbitrary
                signs = torch.randn(batch.num_graphs, encoding.size(1)).sign()
                encoding = encoding * signs.to(x.device)[batch.batch]
            x = torch.cat([x, self.encoding_norm(encoding)], dim=1)
        basis = batch.batch
        if self.mechanism == "wavelets":
            basis = WaveletBasis.from_data(batch)
        return self.classifier(
            x,
            basis,
            batch=batch.batch,
            batch_size=batch.num_graphs,
            edge_index=batch.edge_index,
            edge_attr=batch.edge_attr,
        )


@functools.lru_cache(maxsize=1)
def load_task(directory, mechanism, size):
    """``size`` is that of the encoding, or the wavelets' ``entries_per_node``."""
    transform = Compose([])
    if mechanism == "random_walk":
        transform = AddRandomWalkPE(size, "encoding")
    elif mechanism == "laplacian":  # exact eigenvectors, padded for small graphs
        transform = AddWaveletPE(size, "encoding")
    elif mechanism == "wavelets":
        transform = MMFWavelets(entries_per_node=size)
    return PeptidesTask(directory, transform)


def train(directory, device, checkpoint, *, mechanism, minutes, lr_scale, **options):
    size = options.pop("entries_per_node", None) or options.get("encoding_size")
    task = load_task(directory, mechanism, size)
    torch.manual_seed(torch.initial_seed())  # whether or not the task was cached
    training, validation, test = task.split_graphs(None)
    loader = DataLoader(training, BATCH_SIZE, shuffle=True, drop_last=True)
    batches = (batch for _ in itertools.count() for batch in loader)
    model = Network(task, mechanism, **options).to(device)
    optimizer = MuonAdamW(model)
    for group in optimizer.param_groups:
        group["lr_scale"] = lr_scale

    def train_interval(index):
        start = time.process_time()
        fraction = 0
        while fraction < 1:
            batch = next(batches).to(device)
            task.compute_loss(model(batch), batch.y).backward()
            optimizer.step_at((index + fraction) / VALIDATION_COUNT)
            fraction = (time.process_time() - start) * VALIDATION_COUNT / 60 / minutes

    @torch.no_grad()
    def compute_score(graphs):
        out = torch.cat([model(part.to(device)) for part in DataLoader(graphs, 128)])
        return task.compute_score(out.cpu(), torch.cat([graph.y for graph in graphs]))

    result = runner.fit_model(
        model,
        optimizer,
        train=train_interval,
        validate=lambda: 100 - compute_score(validation),
        epochs=VALIDATION_COUNT,
        checkpoint=checkpoint,
    )
    count = wavelet_utils.count_parameters(model)
    return {**result, "test": compute_score(test), "parameters": count}


def list_settings(args, mechanism):
    names = SHARED_OPTIONS + OWN_OPTIONS.get(mechanism, [])
    points = itertools.product(*(getattr(args, name) for name in names))
    return [dict(zip(names, point, strict=True)) for point in points]


def main(argv=None):
    parser = runner.build_parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--minutes", type=float, default=30.0, help="of CPU, each run")
    parser.add_argument("--models", nargs="+", choices=MODELS.values())
    for name, default in DEFAULTS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, nargs="+", type=type(default), default=[default])
    args = parser.parse_args(argv)
    if not args.minutes > 0:
        parser.error(f"--minutes must be positive, but is {args.minutes}")
    task = load_task(args.data, "none", None)
    checksum = runner.compute_checksum(*(graph.y for graph in task.graphs))
    results = []
    for name, mechanism in MODELS.items():
        if args.models and mechanism not in args.models:
            continue
        grid = list_settings(args, mechanism)
        results += runner.tune_and_repeat(
            args.output / "peptides_controls" / checksum,
            functools.partial(train, args.data, args.device),
            models={name: {"mechanism": mechanism, "minutes": args.minutes}},
            grid=grid,
            runs=args.runs,
        )
        print(f"{name}, best of {len(grid)}: {results[-1]['settings']}", flush=True)
    print(molecules.format_results("Peptides-func", task, results))


if __name__ == "__main__":
    main()
