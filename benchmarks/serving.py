"""Requests per second and p99 latency under wrk, compared with FastAPI over implicit's ALS.

A log of users is served by GET /recommend, and a log of sessions by POST /session/next.
"""

import argparse
import shutil
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx

from benchmarks.als_server import read_interactions
from benchmarks.harness import (
    ROUND_COUNT,
    LoadResult,
    build_environment,
    build_get_requests,
    build_session_requests,
    measure_load,
    run_command,
    run_server,
    serve_nextpick,
)
from storage.database import Database, open_database
from storage.repositories import versions
from storage.repositories.histories import read_user_keys
from tests.support.servers import create_postgres_database, run_postgres, run_redis
from tests.support.service import API_KEY

BASELINE = "implicit ALS-64"
CACHED_REQUEST_COUNT = 1000  # The approximate number of distinct requests in a cached run.


def clone_users(url: str, histories: dict[str, list[str]]) -> list[str]:
    """Copy `histories` to new users, for whom the model can hold no state, and return their ids."""
    with httpx.Client(base_url=url, headers={"X-API-Key": API_KEY}, trust_env=False) as client:
        for user_id, item_ids in histories.items():
            events = [
                {"user_id": f"new-{user_id}", "item_id": item, "event_id": f"{user_id}/{item}"}
                for item in item_ids
            ]
            client.post("/events", json={"events": events}).raise_for_status()
    return [f"new-{user_id}" for user_id in histories]


def replicate_to_postgres(source: Database, events_file: Path, home: Path, url: str) -> None:
    """Import `events_file` into the database at `url`, and activate `source`'s active version."""
    run_command(build_environment(home=home, database_url=url), "import", events_file)
    target = open_database(url)
    if read_user_keys(source) != read_user_keys(target):
        sys.exit(f"--home must contain the events of {events_file} and no others")
    version = versions.get_active_version(source)
    with target.begin_write(exclusive=True) as connection:
        versions.publish_version(connection, version, version.pipelines)
    with target.open_connection() as connection:
        connection.exec_driver_sql("VACUUM ANALYZE")  # Otherwise autovacuum starts during a run.


def start_servers(
    stack: ExitStack, events_file: Path, home: Path
) -> dict[str, tuple[str, list[str]]]:
    """Start each server in `stack`, and return its URL and its requests by label."""

    def start_nextpick(cache_seconds: int, **settings: object) -> str:
        env = build_environment(
            home=home, api_key=API_KEY, retrain_seconds=0, cache_seconds=cache_seconds, **settings
        )
        return stack.enter_context(serve_nextpick(env))

    def start_als(factor_count: int) -> str:
        command = [sys.executable, "-m", "benchmarks.als_server", events_file, str(factor_count)]
        return stack.enter_context(run_server(command, build_environment()))

    histories = defaultdict(list)
    for actor_id, item_id in read_interactions(events_file):
        histories[actor_id].append(item_id)
    actor_ids = list(histories)
    database = open_database(f"sqlite:///{home}/nextpick.db")
    has_users = bool(read_user_keys(database))
    if has_users:
        requests = build_get_requests("recommend", actor_ids)
    else:
        requests = build_session_requests(histories[actor_id] for actor_id in actor_ids[::10])
    step = max(1, len(requests) // CACHED_REQUEST_COUNT)
    cached_requests = requests[::step]
    constant_requests = build_get_requests("constant", actor_ids[:CACHED_REQUEST_COUNT])

    uncached_url = start_nextpick(0)
    baseline_url = start_als(64)
    servers = {
        "Nextpick, uncached": (uncached_url, requests),
        "Nextpick, cached": (start_nextpick(300), cached_requests),
        "Nextpick, uncached, no served-list log": (start_nextpick(0, shown_days=0), requests),
        "Nextpick, cached, no served-list log": (
            start_nextpick(300, shown_days=0),
            cached_requests,
        ),
        BASELINE: (baseline_url, requests),
        "implicit ALS-256": (start_als(256), requests),
        "FastAPI returning a constant": (baseline_url, constant_requests),
    }
    if not has_users:
        return servers

    database_url = create_postgres_database(stack.enter_context(run_postgres()).url)
    redis_url, _ = stack.enter_context(run_redis())
    replicate_to_postgres(database, events_file, home, database_url)
    urls = {"database_url": database_url, "redis_url": redis_url}
    new_user_ids = clone_users(uncached_url, {each: histories[each] for each in actor_ids[::step]})
    new_user_requests = build_get_requests("recommend", new_user_ids)
    return servers | {
        "Nextpick, uncached, users new since training": (uncached_url, new_user_requests),
        "Nextpick on PostgreSQL, uncached": (start_nextpick(0, **urls), requests),
        "Nextpick on PostgreSQL and Redis, cached": (start_nextpick(300, **urls), cached_requests),
    }


def print_results(results: dict[str, list[LoadResult]]) -> None:
    baseline_rate = median(run.requests_per_second for run in results[BASELINE])
    print("| Server | Requests per second | Ratio to ALS-64 | p99, ms |\n| --- | --- | --- | --- |")
    for label, runs in results.items():
        rate = median(run.requests_per_second for run in runs)
        p99_ms = median(run.p99_ms for run in runs)
        print(f"| {label} | {rate:,.0f} | {rate / baseline_rate:.2f} | {p99_ms:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "events", type=Path, help="a gzipped CSV with user_id or session_id, and item_id"
    )
    parser.add_argument("--home", type=Path, help="a home directory trained on those events")
    parser.add_argument("--seconds", type=int, default=8, help="the duration of each timed run")
    parser.add_argument("--rounds", type=int, default=ROUND_COUNT)
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("wrk is not installed (Debian: apt-get install wrk)")

    results = defaultdict(list)
    with ExitStack() as stack:
        home = Path(stack.enter_context(TemporaryDirectory()), "home")
        if options.home:
            shutil.copytree(options.home, home)
        else:
            run_command(build_environment(home=home), "import", options.events)
            run_command(build_environment(home=home), "train")
        servers = start_servers(stack, options.events, home)
        # Interleaving the servers spreads any drift in the machine's speed over all of them.
        for _ in range(options.rounds):
            for label, (url, requests) in servers.items():
                result = measure_load(url, requests, options.seconds, warm_up_seconds=2)
                results[label].append(result)
    print_results(results)


if __name__ == "__main__":
    main()
