"""Attention, GINE and max aggregation, beside PyG on the built product.

Targets beside eager PyG: 5x for GAT and GATv2 and 3x for the others, or on images 4x
and 1.7x. Beside compiled PyG: a geometric mean of 2x. On traffic: a third of PyG's
peak memory.
"""

import argparse
import statistics
from pathlib import Path

import torch
from torch_geometric import nn as pyg

from benchmarks import workloads
from benchmarks.product_conv import EDGE_DIM, build_steps, check_gradients
from benchmarks.timing import measure_median_times, measure_peak_memory, print_table
from torch_geometric_product import Factor, ProductGraph

CONVS = {
    "GAT": lambda c: pyg.GATConv(c, c // 4, heads=4),
    "GATv2": lambda c: pyg.GATv2Conv(c, c // 4, heads=4),
    "Transformer": lambda c: pyg.TransformerConv(c, c // 4, heads=4),
    "GINE": lambda c: pyg.GINEConv(pyg.MLP([c, c, c]), edge_dim=EDGE_DIM),
    "max": lambda c: pyg.SAGEConv(c, c, aggr="max"),
}


def build_knn_workload(_):
    space = workloads.build_knn_factor(1000, 8)
    return workloads.Workload(
        ProductGraph(space, Factor.path(24, directed=True)), 2, 32
    )


WORKLOADS = workloads.WORKLOADS | {"knn": build_knn_workload}
DEFAULT_WORKLOADS = "traffic", "images", "knn", "roads", "sound"


def measure(workload, build):
    """Return our milliseconds, both speedups, and each implementation's peak MB."""
    steps = build_steps(workload, build, "sum", compiled=True)
    del steps["dense"]
    check_gradients(steps)
    ours, eager, compiled = measure_median_times(steps, 0.5).values()
    peaks = [measure_peak_memory(step) / 1e6 for step in steps.values()]
    return 1e3 * ours, eager / ours, compiled / ours, *peaks


def iterate_rows(args):
    speedups = []
    for name in args.only:
        workload = WORKLOADS[name](args.data)
        for conv in args.convs:
            row = measure(workload, CONVS[conv])
            speedups.append(row[1:3])
            yield name, conv, *row
    means = map(statistics.geometric_mean, zip(*speedups, strict=True))
    yield "geometric mean", None, None, *means, None, None, None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of datasets")
    parser.add_argument(
        "--only", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS
    )
    parser.add_argument("--convs", nargs="+", choices=CONVS, default=list(CONVS))
    torch.manual_seed(0)
    header = ["workload", "conv", "ours ms", "× PyG", "× compiled"]
    header += ["peak MB", "PyG's", "compiled PyG's"]
    print_table(header, iterate_rows(parser.parse_args()))
