"""The error of fit_mmf and of other approximations, against the size of the core."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import NullFormatter

from benchmarks.mmf_baselines import (
    compute_greedy_mmf_error,
    compute_jacobi_error,
    compute_nystrom_error,
)
from benchmarks.timing import print_table
from tests.mmf import matrices
from torch_geometric_product import fit_mmf

STYLES = {
    "Nyström": "kx:",
    "greedy MMF": "C7s-.",
    "k = 2": "C0o-",
    "Jacobi as k = 2": "C0^--",
    "k = 4": "C2o-",
    "Jacobi as k = 4": "C2^--",
    "k = 8": "C3o-",
    "Jacobi as k = 8": "C3^--",
}


def compute_errors(matrix, core_size):
    """In the order of STYLES. Jacobi gets as many multiplications as our rotations."""
    dense = matrices.to_dense(matrix)
    rng = np.random.default_rng(0)
    row = [
        np.median([compute_nystrom_error(dense, core_size, rng) for _ in range(9)]),
        compute_greedy_mmf_error(dense, core_size) if len(dense) <= 512 else None,
    ]
    for k in 2, 4, 8:
        mmf = fit_mmf(matrix, k=k, core_size=core_size, progress=False)
        givens = mmf.rotations.numel() // 4
        row += [mmf.error, compute_jacobi_error(dense, givens, core_size)]
    return row


def plot_curves(curves, file):
    figure, axes = plt.subplots(2, 3, figsize=(11, 7), layout="constrained")
    for ax, (name, curve) in zip(axes.flat, curves.items(), strict=True):
        columns = zip(*curve.values(), strict=True)
        for (label, style), column in zip(STYLES.items(), columns, strict=True):
            ax.loglog(list(curve), column, style, label=label, markersize=4)
        ax.set(title=name, xlabel="core size", ylabel="Frobenius error")
        ax.set_xticks(list(curve), map(str, curve))
        ax.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(handles=axes[0, 0].lines, loc="outside lower center", ncols=4)
    figure.savefig(file, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of datasets")
    parser.add_argument("--plot", default="docs/images/mmf_quality.png")
    args = parser.parse_args()
    cases = {
        "karate": (matrices.build_karate(), [8, 12, 16, 24]),
        "Cayley": (matrices.build_cayley(), [8, 16, 32, 64]),
        "Kronecker": (matrices.build_kronecker(), [16, 48, 128]),
        "digits kernel": (matrices.load_digits_kernel(args.data, 400), [16, 48, 128]),
        "smooth kernel": (matrices.build_smooth_kernel(400), [16, 48, 128]),
        "indefinite": (matrices.build_indefinite(400), [16, 48, 128]),
    }
    curves = {
        name: {size: compute_errors(matrix, size) for size in sizes}
        for name, (matrix, sizes) in cases.items()
    }
    plot_curves(curves, args.plot)
    rows = [(name, 8 if name == "karate" else 16) for name in curves]
    rows = [[name, size, *curves[name][size]] for name, size in rows]
    cora = matrices.load_planetoid(args.data, "Cora")
    rows.append(["Cora", 208, *compute_errors(cora, 208)])
    rows.append(["roads", 64, *compute_errors(matrices.load_roads(args.data), 64)])
    print_table(["matrix", "core", *STYLES], rows)


if __name__ == "__main__":
    main()
