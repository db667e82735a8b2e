"""Resumable runs, model selection on validation data, and result tables."""

import argparse
import copy
import functools
import hashlib
import json
import math
import re
import statistics
import time
from pathlib import Path

import torch
from tqdm import tqdm


def build_parser(description, runs=3):
    """Return a parser with the arguments that all experiments share."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("data", type=Path, help="the dataset directory")
    parser.add_argument(
        "--output", type=Path, default="output", help="the results directory"
    )
    parser.add_argument(
        "--runs", type=parse_positive_int, default=runs, help="the number of seeds"
    )
    return parser


def parse_positive_int(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def compute_checksum(*tensors):
    """Return a short hash of the data, to separate the cached runs of datasets."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()[:8]


def run_cached(directory, name, seed, train, **settings):
    """Return ``train(checkpoint, **settings)`` for this seed, cached on disk.

    ``train`` returns a dict of JSON values, and may pass ``checkpoint`` to
    ``fit_model``. File names include a hash of ``settings``.
    """
    key = hashlib.sha256(json.dumps([name, settings], sort_keys=True).encode())
    label = re.sub(r"\W+", "-", name)
    path = Path(directory) / f"{label}-seed{seed}-{key.hexdigest()[:12]}.json"
    checkpoint = path.with_suffix(".pt")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(seed)
        start = time.process_time()
        result = train(checkpoint, **settings)
        metadata = {"name": name, "seed": seed, "settings": settings}
        text = json.dumps(
            {**metadata, "seconds": time.process_time() - start, **result}
        )
        _write_atomically(path, lambda file: file.write_text(text))
        checkpoint.unlink(missing_ok=True)
    return json.loads(path.read_text())


def fit_model(
    model,
    optimizer,
    train,
    validate,
    epochs,
    checkpoint=None,
    max_epochs_without_improvement=math.inf,
):
    """Train, and leave the model in eval mode at the epoch of minimum ``validate()``.

    ``train(epoch)`` runs one epoch. Given a ``checkpoint``, an interrupted fit resumes
    from its last epoch and gives the same result. Returns the minimum validation error,
    its epoch, the error of every epoch, and the CPU seconds spent in ``train``.
    """
    errors = []
    seconds = 0.0
    best_state = None
    if checkpoint and checkpoint.exists():
        errors, seconds, best_state, weights, optimizer_state, rng_state = torch.load(
            checkpoint
        )
        model.load_state_dict(weights)
        optimizer.load_state_dict(optimizer_state)
        torch.set_rng_state(rng_state)
    label = checkpoint and checkpoint.stem
    for epoch in tqdm(range(len(errors), epochs), label, leave=False, disable=None):
        best_epoch = errors.index(min(errors)) if errors else epoch
        if epoch - best_epoch > max_epochs_without_improvement:
            break
        model.train()
        start = time.process_time()
        train(epoch)
        seconds += time.process_time() - start
        model.eval()
        with torch.no_grad():
            error = float(validate())
        if math.isnan(error):
            error = math.inf
        if error < min(errors, default=math.inf):
            best_state = copy.deepcopy(model.state_dict())
        errors.append(error)
        if checkpoint:
            state = model.state_dict(), optimizer.state_dict(), torch.get_rng_state()
            saved = errors, seconds, best_state, *state
            _write_atomically(checkpoint, functools.partial(torch.save, saved))
    if best_state is None:
        raise FloatingPointError(
            "no validation error was finite; lower the learning rate"
        )
    model.load_state_dict(best_state)
    model.eval()
    min_error = min(errors)
    return {
        "validation": min_error,
        "epoch": errors.index(min_error) + 1,
        "errors": errors,
        "seconds": seconds,
    }


def set_one_cycle_lr(optimizer, max_lr, progress):
    """Raise the learning rate to ``max_lr`` at ``progress=0.2``, then lower it to 0.

    The schedule has no state, so a checkpoint need not store it.
    """
    for group in optimizer.param_groups:
        group["lr"] = max_lr * min(0.1 + 4.5 * progress, 1.25 * (1 - progress))


def tune_and_repeat(directory, train, models, grid, runs):
    """Search ``grid`` with seed 0, then run all seeds with the best settings.

    ``models`` maps a name to that model's fixed settings.
    """
    results = []
    for name, fixed in models.items():
        trials = [
            run_cached(directory, name, 0, train, **fixed, **point) for point in grid
        ]
        best = min(trials, key=lambda result: result["validation"])["settings"]
        results += [
            run_cached(directory, name, seed, train, **best) for seed in range(runs)
        ]
    return results


def format_mean_std(values, digits=2):
    """Return ``mean ± standard deviation``, or just the value if there is one."""
    mean = f"{statistics.fmean(values):,.{digits}f}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {statistics.stdev(values):.{digits}f}"


def format_table(title, results, columns):
    """Return a Markdown table with a row for each name in ``results``.

    ``columns`` maps a heading to the key of a result, and its number of digits.
    """
    rows = [[title, *columns, "runs"], ["---"] * (len(columns) + 2)]
    for name in dict.fromkeys(result["name"] for result in results):
        runs = [result for result in results if result["name"] == name]
        cells = [
            format_mean_std([r[key] for r in runs], n) for key, n in columns.values()
        ]
        rows.append([name, *cells, str(len(runs))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _write_atomically(path, save):
    """Write through a temporary file, so an interruption cannot truncate ``path``."""
    temporary = path.with_name(f"{path.name}.partial")
    save(temporary)
    temporary.replace(path)
