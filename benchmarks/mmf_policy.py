"""Whether the policy learns, beats the greedy search, and transfers."""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.timing import print_table
from tests.mmf import matrices
from torch_geometric_product import fit_mmf
from torch_geometric_product.mmf import MMFPolicy

CASES = [("karate", 8, 2), ("karate", 8, 4), ("cayley", 16, 2), ("cayley", 16, 4)]


def sample_mean_error(policy, seed, matrix, **options):
    """The mean error of 32 new episodes, in which the policy is not trained."""
    mmf = fit_mmf(matrix, select=policy, seed=1000 + seed, progress=False, **options)
    return -float(mmf.rewards.mean())


def run_trial(seed, matrix, **options):
    start = time.process_time()
    mmf = fit_mmf(matrix, select="policy", seed=seed, progress=False, **options)
    seconds = time.process_time() - start
    policies = (MMFPolicy(seed), mmf.policy)
    other = matrices.build_knn(60)
    same_matrix = [sample_mean_error(p, seed, matrix, **options) for p in policies]
    other_matrix = [sample_mean_error(p, seed, other, k=options["k"]) for p in policies]
    results = *same_matrix, mmf.error, *other_matrix, seconds
    return mmf.rewards.mean(1).numpy(), results


def run_trials(seeds, axes):
    for (name, core_size, k), ax in zip(CASES, axes, strict=True):
        matrix = getattr(matrices, f"build_{name}")()
        options = {"k": k, "core_size": core_size}
        trials = [run_trial(seed, matrix, **options) for seed in range(seeds)]
        curves, results = map(np.array, zip(*trials, strict=True))
        episode_counts = 8 * np.arange(1, curves.shape[1] + 1)
        ax.plot(episode_counts, curves.T, "C0", alpha=0.25, linewidth=0.8)
        ax.plot(episode_counts, curves.mean(0), "C0", linewidth=2)
        ax.set(title=f"{name}, k = {k}", xlabel="episodes")
        before, after, best, other_before, other_after, seconds = results.T
        greedy = fit_mmf(matrix, **options).error
        yield (
            name,
            k,
            *_format_comparison(before, after),
            *_format_comparison(other_before, other_after),
            f"{greedy:.4g}",
            *_format_comparison(np.full(seeds, greedy * (1 - 1e-4)), best)[1:],
            seconds.mean(),
        )


def _format_comparison(old, new):
    summaries = [f"{e.mean():.4g} ± {e.std(ddof=1):.2g}" for e in (old, new)]
    return *summaries, f"{np.sum(new < old)} of {len(new)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--plot", default="docs/images/mmf_policy.png")
    args = parser.parse_args()
    figure, axes = plt.subplots(1, len(CASES), figsize=(12, 3), layout="constrained")
    axes[0].set_ylabel("reward: minus the error")
    header = (
        "matrix, k, untrained, trained, wins, untrained on kNN, trained on kNN, wins, "
        "greedy, result, wins, CPU seconds"
    )
    print_table(header.split(", "), run_trials(args.seeds, axes))
    figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()
