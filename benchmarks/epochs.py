"""Seconds per epoch of `lightgcn` and `clsr-gnn`, compared with RecBole's LightGCN and SRGNN."""

import argparse
import gzip
import json
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.protocols import load_event_file
from domain.dataset import Dataset
from models.registry import MODELS
from training.fit.loop import train_model

# Each model's counterpart in RecBole, and the data set on which the two are timed.
COMPARISONS = {"lightgcn": ("LightGCN", "gowalla"), "clsr-gnn": ("SRGNN", "diginetica")}
RECBOLE_FIELDS = ("user_id:token", "item_id:token", "timestamp:float")


class EpochTiming(NamedTuple):
    seconds: float
    batch_size: int
    example_count: int


def time_recbole_epoch(python: Path, model_name: str, file: Path) -> EpochTiming:
    _, *rows = gzip.decompress(file.read_bytes()).decode().replace(",", "\t").splitlines()
    header = "\t".join(RECBOLE_FIELDS[: 1 + rows[0].count("\t")])
    script = Path(__file__).with_name("recbole_epoch.py").resolve()
    with TemporaryDirectory() as directory:
        log_directory = Path(directory, "log")
        log_directory.mkdir()
        (log_directory / "log.inter").write_text("\n".join([header, *rows]))
        command = [python, script, model_name, log_directory]
        output = subprocess.check_output(command, cwd=directory, text=True)
    return EpochTiming(**json.loads(output.splitlines()[-1]))


def time_nextpick_epoch(model_name: str, data: Dataset, **settings: int) -> EpochTiming:
    """Time one whole epoch on `data`, including the refresh of the served vectors."""
    entry = MODELS[model_name]
    rng = np.random.default_rng(0)
    model = entry.build_model(entry.config_class(**settings))
    model.initialise_state(data, rng)
    start_time = time.perf_counter()
    train_model(model, rng, 1, lambda _: None)
    seconds = time.perf_counter() - start_time
    return EpochTiming(seconds, model.config.batch_size, len(model.start_epoch(0, rng)))


def print_row(label: str, timing: EpochTiming, baseline: EpochTiming) -> None:
    sizes = f"{timing.batch_size:,} | {timing.example_count:,}"
    speedup = baseline.seconds / timing.seconds
    print(f"| {label} | {sizes} | {timing.seconds:.1f} | {speedup:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of gowalla/ and diginetica/")
    parser.add_argument("python", type=Path, help="the interpreter of RecBole's environment")
    parser.add_argument("--model", action="append", choices=COMPARISONS, help="default: both")
    options = parser.parse_args()

    print("| Model | Batch size | Examples | Seconds per epoch | Speedup |")
    print("| --- | --- | --- | --- | --- |")
    for model_name in options.model or COMPARISONS:
        recbole_name, dataset_name = COMPARISONS[model_name]
        file = options.data / dataset_name / "train.csv.gz"
        data = load_event_file(file)
        baseline = time_recbole_epoch(options.python.absolute(), recbole_name, file)
        print_row(f"RecBole {recbole_name}, {dataset_name}", baseline, baseline)
        for settings in ({}, {"batch_size": baseline.batch_size}):
            print_row(model_name, time_nextpick_epoch(model_name, data, **settings), baseline)


if __name__ == "__main__":
    main()
