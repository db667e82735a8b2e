"""The ablation of ProductForecaster on PEMS08, with blocks of the inputs missing.

    python -m experiments.forecasting_outages DATA

The protocol is that of ``experiments.forecasting``. In the inputs of all three splits,
each sensor starts an outage of one to four hours with probability 0.01 at each step.
The targets are complete.
"""

import functools

import torch

from experiments import forecasting, runner

OUTAGE_PROBABILITY = 0.01
OUTAGE_STEPS = range(12, 49)
VARIANTS = [
    "no road factor",
    "no learned factor",
    "no time factor",
    "none of the three",
]
COLUMNS = {
    "MAE": ("mae", 2),
    "MAE with readings": ("mae_with_readings", 2),
    "MAE without readings": ("mae_without_readings", 2),
    "validation MAE": ("validation", 2),
    "CPU seconds": ("seconds", 0),
}


class OutageWindows(forecasting.Windows):
    """Windows whose inputs are NaN during each outage."""

    def __init__(self, flow, seed=0):
        super().__init__(flow)
        self.inputs = flow.masked_fill(sample_outages(flow.shape, seed), torch.nan)

    @torch.no_grad()
    def compute_metrics(self, model, times):
        """Return the MAE, and that of the sensors with and without any input."""
        error, target = self.collect_errors(model, times)
        has_reading = self.get_history(times).isfinite().any(1, keepdim=True)
        is_scored = target > 0
        return {
            "mae": error[is_scored].mean().item(),
            "mae_with_readings": error[is_scored & has_reading].mean().item(),
            "mae_without_readings": error[is_scored & ~has_reading].mean().item(),
        }


def sample_outages(shape, seed):
    """Return a mask of ``shape``, whose first dimension is time; True in an outage."""
    generator = torch.Generator().manual_seed(seed)
    is_start = torch.rand(shape, generator=generator) < OUTAGE_PROBABILITY
    lengths = torch.randint(
        OUTAGE_STEPS.start, OUTAGE_STEPS.stop, shape, generator=generator
    )
    steps = torch.arange(shape[0]).view(-1, 1, 1)
    ends = (steps + lengths) * is_start
    return steps < ends.cummax(0).values


def main(argv=None):
    parser = runner.build_parser(__doc__)
    parser.add_argument("--epochs", type=runner.parse_positive_int, default=2)
    args = parser.parse_args(argv)
    flow, road = forecasting.load_pems(args.data)
    windows = OutageWindows(flow)
    checksum = runner.compute_checksum(windows.inputs, flow, road)
    directory = args.output / "forecasting_outages" / checksum
    train = functools.partial(forecasting.train_model, windows, road)
    variants = {"ProductForecaster": {}}
    variants |= {name: forecasting.ABLATIONS[name] for name in VARIANTS}
    shared = {"model": "ProductForecaster", "epochs": args.epochs}
    results = [
        runner.run_cached(directory, name, seed, train, **shared, **options)
        for seed in range(args.runs)
        for name, options in variants.items()
    ]
    print(runner.format_table("test error", results, COLUMNS))
    print(f"\n{windows.inputs.isnan().float().mean():.1%} of the inputs are missing.")


if __name__ == "__main__":
    main()
