"""Import, training, serving and the dashboard, on synthetic logs of 1M and 10M events.

A log of N events has N / 20 users and N / 10 items, in clusters of 200 items. Popularity is skewed
within and between clusters. Every user has item 0, and one bot has 1% of the events.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import duckdb
import httpx
import numpy as np

from benchmarks.harness import (
    ROUND_COUNT,
    Environment,
    build_environment,
    build_get_requests,
    build_session_requests,
    measure_load,
    run_command,
    serve_nextpick,
)
from domain.timestamps import SECONDS_PER_DAY
from tests.support.service import API_KEY

CLUSTER_SIZE = 200
SESSION_LENGTH = 4
EVENTS_PER_USER = 20
EVENTS_PER_ITEM = 10
START_TIMESTAMP = 1_700_000_000
DASHBOARD_PATHS = (
    "/",
    "/dashboard/playground?user_id=7",
    "/dashboard/items?q=nothing",
    "/dashboard/item?id=7",
    "/dashboard/users?q=nobody",
    "/dashboard/user?id=7",
    "/dashboard/models",
    "/dashboard/scenarios",
    "/dashboard/experiments",
)


def sample_cluster_offsets(rng: np.random.Generator, shape: int | tuple[int, int]) -> np.ndarray:
    return (rng.random(shape) ** 3 * CLUSTER_SIZE).astype(int)


def write_event_log(path: Path, event_count: int) -> None:
    rng = np.random.default_rng(0)
    user_count = event_count // EVENTS_PER_USER
    item_count = event_count // EVENTS_PER_ITEM
    session_count = event_count // SESSION_LENGTH
    clusters = (rng.random(user_count) ** 1.5 * (item_count // CLUSTER_SIZE)).astype(int)
    users = rng.integers(user_count, size=session_count).repeat(SESSION_LENGTH)
    starts = rng.integers(365 * SECONDS_PER_DAY, size=session_count).repeat(SESSION_LENGTH)
    timestamps = START_TIMESTAMP + starts + np.arange(event_count) % SESSION_LENGTH * 60
    items = clusters[users] * CLUSTER_SIZE + sample_cluster_offsets(rng, event_count)
    coverage_rows, top_item_rows, bot_rows, _ = np.split(
        rng.permutation(event_count), np.cumsum([item_count, user_count, event_count // 100])
    )

    # Every item gets an event, from a user of its own cluster if there is one.
    items[coverage_rows] = np.arange(item_count)
    sorted_users = clusters.argsort()
    first_users = clusters[sorted_users].searchsorted(items[coverage_rows] // CLUSTER_SIZE)
    user_positions = (first_users + rng.integers(20, size=item_count)).clip(max=user_count - 1)
    users[coverage_rows] = sorted_users[user_positions]

    users[top_item_rows] = np.arange(user_count)
    items[top_item_rows] = 0

    users[bot_rows] = user_count
    items[bot_rows] = rng.integers(item_count, size=len(bot_rows))
    timestamps[bot_rows] = START_TIMESTAMP + np.arange(len(bot_rows))
    with duckdb.connect() as connection:
        connection.register("log", {"user_id": users, "item_id": items, "timestamp": timestamps})
        connection.table("log").write_csv(str(path))


def prepare_home(directory: Path, event_count: int) -> Environment:
    """Import and train a log of `event_count` events, unless `directory` already has its home."""
    home = directory / str(event_count)
    env = build_environment(home=home, admin_key=API_KEY, cache_seconds=0, retrain_seconds=0)
    if not home.exists():
        path = directory / "log.csv"
        write_event_log(path, event_count)
        for command, *arguments in (["import", path], ["train"]):
            result = run_command(env, command, *arguments)
            cost = f"{result.seconds:.0f} s, {result.peak_memory_bytes / 1e9:.1f} GB"
            print(f"{event_count:,} events: {command} {cost}", flush=True)
    return env


def build_requests(event_count: int) -> dict[str, list[str]]:
    rng = np.random.default_rng(1)
    clusters = rng.integers(event_count // EVENTS_PER_ITEM // CLUSTER_SIZE, size=(20_000, 1))
    sessions = clusters * CLUSTER_SIZE + sample_cluster_offsets(rng, (20_000, SESSION_LENGTH))
    users = rng.integers(event_count // EVENTS_PER_USER, size=50_000)
    return {
        "users": build_get_requests("recommend", users.tolist()),
        "sessions": build_session_requests(sessions.tolist()),
        "similar": build_get_requests("similar", sessions[:, 0].tolist()),
    }


def measure_serving(urls: dict[int, str]) -> None:
    """Print the throughput of the servers at `urls`, which is keyed by event count."""
    requests = {size: build_requests(size) for size in urls}
    for kind in ("users", "sessions", "similar"):
        rates = {size: [] for size in urls}
        for size in [*urls] * ROUND_COUNT:
            result = measure_load(urls[size], requests[size][kind], 3, warm_up_seconds=1)
            rates[size].append(result.requests_per_second)
        for size, runs in rates.items():
            item_count = size // EVENTS_PER_ITEM
            print(f"{item_count:,} items: {kind} {median(runs):,.0f} per second", flush=True)


def measure_dashboard(url: str, event_count: int) -> None:
    with httpx.Client(base_url=url, headers={"X-API-Key": API_KEY}, trust_env=False) as client:
        for path in DASHBOARD_PATHS:
            seconds = client.get(path).raise_for_status().elapsed.total_seconds()
            print(f"{event_count:,} events: {path} {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[10**6, 10**7], help="event counts")
    parser.add_argument("--directory", type=Path, help="stores trained homes for reuse")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = options.directory or Path(stack.enter_context(TemporaryDirectory()))
        envs = {size: prepare_home(directory, size) for size in options.sizes}
        urls = {size: stack.enter_context(serve_nextpick(env)) for size, env in envs.items()}
        measure_serving(urls)
        measure_dashboard(urls[options.sizes[-1]], options.sizes[-1])


if __name__ == "__main__":
    main()
