"""`nextpick recommend --all` compared with implicit's batch `recommend` for ALS-256, on all cores.

Nextpick is timed as a command, from its start to the finished file. implicit is timed for the one
call, with its model and the histories already in memory, and writes nothing.
"""

import argparse
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.als_server import fit_one_iteration, load_interaction_matrix
from benchmarks.harness import ROUND_COUNT, build_environment, run_command


def get_cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def time_call(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall and CPU seconds of `function`, including its child processes."""
    start_time = time.monotonic()
    start_cpu_seconds = get_cpu_seconds()
    function()
    return time.monotonic() - start_time, get_cpu_seconds() - start_cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=Path, help="a gzipped CSV with user_id and item_id")
    parser.add_argument("--home", type=Path, help="a home directory trained on those events")
    parser.add_argument("--k", type=int, default=20)
    options = parser.parse_args()

    counts = load_interaction_matrix(options.events).counts
    users = np.arange(counts.shape[0])
    with threadpool_limits(1, "blas"):
        als = fit_one_iteration(counts, 256)
    with TemporaryDirectory() as directory:
        env = build_environment(home=options.home or directory, device="cpu")
        if not options.home:
            run_command(env, "import", options.events)
            run_command(env, "train")
        write_lists = partial(run_command, env, "recommend", "--k", options.k, "--out")
        functions = {
            "implicit ALS-256, only the call": partial(als.recommend, users, counts, N=options.k),
            "Nextpick to Parquet": partial(write_lists, f"{directory}/lists.parquet", "--all"),
            "Nextpick to CSV": partial(write_lists, f"{directory}/lists.csv", "--all"),
            "Nextpick's start-up, for one user": partial(write_lists, f"{directory}/one.csv", "u"),
        }
        timings = {label: [] for label in functions}
        for label in [*functions] * ROUND_COUNT:
            timings[label].append(time_call(functions[label]))
    print(f"{len(users):,} users, top {options.k}, the median of {ROUND_COUNT} rounds")
    print("| | Seconds | CPU seconds |\n| --- | --- | --- |")
    for label, runs in timings.items():
        wall_seconds, cpu_seconds = map(median, zip(*runs, strict=True))
        print(f"| {label} | {wall_seconds:.1f} | {cpu_seconds:.1f} |")


if __name__ == "__main__":
    main()
