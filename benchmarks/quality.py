"""The quality of `auto` with default settings on each public split, as in `nextpick evaluate`.

Each run is written to standard error as a line of JSON, and the means over seeds to standard
output.
"""

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from app.device import select_device
from benchmarks.als import evaluate_tuned_als
from benchmarks.protocols import PUBLISHED_SEEN_POLICIES
from models.registry import Task
from models.training_spec import plan_training
from storage.database import Database
from storage.importing.events import import_events
from training.evaluate import Split, evaluate_split, load_given_split, split_event_file
from training.fitting import Fitter


class SplitSpec(NamedTuple):
    directory: str
    task: Task
    train_file: str = "train.csv.gz"
    test_file: str | None = "test.csv.gz"  # With None, a fifth of `train_file` is held out.
    negatives_file: str | None = None
    k: int = 20
    compare_als: bool = False
    ignored_fields: tuple[str, ...] = ()


SPLITS = {
    "gowalla": SplitSpec("gowalla", "recommend"),
    "yelp2018": SplitSpec("yelp2018", "recommend"),
    "diginetica": SplitSpec("diginetica", "session"),
    "tmall": SplitSpec("tmall", "session"),
    "ml-1m-rank": SplitSpec("ml-1m", "rank", negatives_file="negatives.csv.gz", k=10),
    "ml-100k-ratings": SplitSpec("ml-100k", "predict", "u1.base", "u1.test"),
    "douban-ratings": SplitSpec("douban", "predict"),
    "yoochoose": SplitSpec("yoochoose1_64", "session"),
    "amazon-cds": SplitSpec("amazon-cds", "recommend", compare_als=True),
    "ml-100k": SplitSpec(
        "ml-100k",
        "recommend",
        "u1.base",
        "u1.test",
        compare_als=True,
        ignored_fields=("timestamp",),
    ),
    "ml-100k-in-time": SplitSpec("ml-100k", "recommend", "u.data", None, compare_als=True),
    "ml-1m": SplitSpec("ml-1m", "recommend", "ratings.csv.gz", None, compare_als=True),
    "douban": SplitSpec("douban", "recommend", compare_als=True),
    "book-crossing": SplitSpec(
        "book-crossing", "recommend", "BX-Ratings.csv.gz", None, compare_als=True
    ),
}


def load_split(root: Path, spec: SplitSpec) -> Split:
    def import_file(database: Database, file: Path) -> None:
        import_events(database, [file], dict.fromkeys(spec.ignored_fields, ""))

    directory = root / spec.directory
    train_file = directory / spec.train_file
    seen = PUBLISHED_SEEN_POLICIES.get(spec.task, "auto")
    if spec.test_file is None:
        return split_event_file(spec.task, train_file, import_file, seed=0, seen=seen)
    test_file = directory / spec.test_file
    negatives_file = directory / spec.negatives_file if spec.negatives_file else None
    return load_given_split(
        spec.task, train_file, test_file, import_file, negatives_file=negatives_file, seen=seen
    )


def evaluate_seeds(root: Path, name: str, seeds: list[int]) -> dict[str, list[dict[str, float]]]:
    """Return the metrics for each of `seeds` on the split `name`, keyed by row label."""
    split_spec = SPLITS[name]
    split = load_split(root, split_spec)
    specs = plan_training("auto", None, {}, {})
    tasks = split.select_serving_tasks(specs)
    device = select_device("auto")
    results = {name: []}
    for seed in seeds:
        fitters = [Fitter(task, specs[task], device, seed, lambda *_: None) for task in tasks]
        metrics, holdout = evaluate_split(fitters, split, split_spec.k)
        print(json.dumps([name, seed, metrics, holdout.selected_settings]), file=sys.stderr)
        results[name].append(metrics)
    if split_spec.compare_als:
        results[f"{name}, tuned ALS"] = [evaluate_tuned_als(split, split_spec.k)]
    return results


def format_mean(values: list[float]) -> str:
    if max(values) > 1.5:  # The values are counts, hyperparameters or durations.
        return f"{mean(values):,.0f}"
    return f"{mean(values):.4f}" + (f" ± {stdev(values):.4f}" if len(values) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the parent of each data set's directory")
    parser.add_argument("--set", action="append", choices=SPLITS, help="default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    # Each split runs in a new process, so that its peak memory is measured separately.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.set or SPLITS:
            results = pool.submit(evaluate_seeds, options.data, name, options.seeds).result()
            for label, runs in results.items():
                cells = (f"{key} {format_mean([run[key] for run in runs])}" for key in runs[0])
                print(f"{label}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
