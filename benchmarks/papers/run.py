"""Run and print the papers' tables. Each result is saved when it completes, and then reused."""

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

import torch

from app.device import select_device
from benchmarks.papers.splits import load_split
from benchmarks.papers.tables import TABLES, Table, parse_training_spec
from models.registry import MODELS, Task
from training.evaluate import evaluate_split
from training.fitting import Fitter

_OMITTED_METRIC_PREFIXES = ("cases", "train_seconds", "peak_memory_mb", "coverage", "light_")
type Metrics = dict[str, float]


class Run(NamedTuple):
    dataset: str
    task: Task
    k: int
    row: str
    seed: int

    @property
    def key(self) -> str:
        """The result's cache key. It has every setting, so a changed default invalidates it."""
        spec = parse_training_spec(self.row)
        config = spec.build_config(self.task).model_dump()
        return json.dumps([self.dataset, self.task, self.k, spec.model, config, self.seed])


def list_runs(table: Table, seed_count: int) -> dict[str, list[Run]]:
    """Return the runs of `table` by row label."""
    return {
        label: [
            Run(table.dataset, table.task, table.k, row, seed)
            for seed in range(seed_count if label in table.rows else 1)
        ]
        for label, row in (table.rows | table.single_seed_rows).items()
    }


def evaluate_run(root: Path, run: Run) -> Metrics:
    torch.set_num_threads(1)
    split = load_split(root, run.dataset, run.task)
    spec = parse_training_spec(run.row)
    (task,) = split.select_serving_tasks(dict.fromkeys(MODELS[spec.model].tasks, spec))
    fitter = Fitter(task, spec, select_device("auto"), run.seed, lambda *_: None)
    metrics, _ = evaluate_split([fitter], split, run.k)
    return metrics


def evaluate_missing_runs(
    root: Path, runs: list[Run], results_path: Path, process_count: int
) -> dict[str, Metrics]:
    """Append the `runs` that `results_path` lacks to it, and return all its results by key."""
    results_path.parent.mkdir(parents=True, exist_ok=True)
    results_path.touch()
    results = dict(map(json.loads, results_path.read_text().splitlines()))
    # Sorting by seed gives an interrupted benchmark complete tables.
    missing_runs = sorted((run for run in runs if run.key not in results), key=lambda run: run.seed)
    pool = ProcessPoolExecutor(process_count, get_context("spawn"))
    try:
        run_by_future = {pool.submit(evaluate_run, root, run): run for run in missing_runs}
        for completed_count, future in enumerate(as_completed(run_by_future), 1):
            run = run_by_future[future]
            results[run.key] = future.result()
            with results_path.open("a") as file:
                print(json.dumps([run.key, results[run.key]]), file=file)
            print(f"{completed_count}/{len(missing_runs)}", *run, file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def format_mean(values: list[float]) -> str:
    return f"{mean(values):.4f}" + (f" ± {stdev(values):.4f}" if len(set(values)) > 1 else "")


def format_table(title: str, rows: dict[str, list[Metrics]]) -> str:
    """Return a Markdown table of each row's means and standard deviations over seeds."""
    first_result = next(iter(rows.values()))[0]
    names = [name for name in first_result if not name.startswith(_OMITTED_METRIC_PREFIXES)]
    lines = [[title, *names], ["---"] * (1 + len(names))]
    for label, results in rows.items():
        cells = (format_mean([result[name] for result in results]) for name in names)
        lines.append([label, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the parent of ml-100k/, tmall/ and book-crossing/")
    parser.add_argument("--table", action="append", choices=TABLES, help="default: all")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    parser.add_argument("--jobs", type=int, default=2, help="the number of one-thread processes")
    parser.add_argument("--results", type=Path, default=Path(".benchmarks/papers.jsonl"))
    options = parser.parse_args()

    tables = {name: list_runs(TABLES[name], options.seeds) for name in options.table or TABLES}
    all_runs = [run for rows in tables.values() for runs in rows.values() for run in runs]
    results = evaluate_missing_runs(options.data, all_runs, options.results, options.jobs)
    for name, rows in tables.items():
        metrics = {label: [results[run.key] for run in runs] for label, runs in rows.items()}
        print(format_table(f"{name}, on {TABLES[name].dataset}", metrics), end="\n\n")


if __name__ == "__main__":
    main()
