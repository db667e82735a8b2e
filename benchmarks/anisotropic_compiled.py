"""AnisotropicConv in eager mode, beside torch.compile of its two baselines.

Target: 2x the faster compiled baseline.
"""

from benchmarks.anisotropic import build_steps, check_agreement
from benchmarks.timing import measure_median_times, print_table
from benchmarks.workloads import parse_arguments

NAMES = "ours", "pyg, compiled", "dense, compiled"


def measure_speedups(workload):
    all_steps, _ = build_steps(workload, compiled=True)
    steps = {name: all_steps[name] for name in NAMES}
    check_agreement(steps)
    ours, *baselines = measure_median_times(steps).values()
    return 1e3 * ours, *(seconds / ours for seconds in baselines)


if __name__ == "__main__":
    workloads = parse_arguments(__doc__, default=("traffic", "images")).workloads
    print_table(
        ["workload", "ms", "× compiled PyG", "× compiled dense factors"],
        ((name, *measure_speedups(workload)) for name, workload in workloads),
    )
