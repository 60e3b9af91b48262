"""Memory over a long run with a million distinct users, and latency during dependency outages.

The benchmark starts PostgreSQL and Redis. Redis has no memory limit, which could hide growth.
"""

import argparse
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import redis

from benchmarks.harness import build_get_requests, measure_load
from tests.support.servers import create_postgres_database, run_postgres, run_redis
from tests.support.service import Client, Nextpick, find_worker_processes

USER_COUNT = 1_000_000
TRAINED_USER_COUNT = 20_000
ITEM_COUNT = 5_000
USERS_PER_REQUEST = 10
CLIENT_COUNT = 4


def import_user_events(shop: Nextpick, user_range: range, events_per_user: int) -> None:
    rng = np.random.default_rng(user_range.start)
    users = np.repeat(user_range, events_per_user)
    items = (users % 50 * 100 + rng.zipf(1.3, len(users))) % ITEM_COUNT
    path = shop.directory / "events.csv"
    np.savetxt(path, np.c_[users, items], "%d", ",", header="user,item", comments="")
    shop.run_command("import", path)


def measure_memory(api: Client, cache: redis.Redis, minute_count: int) -> None:
    """Request each user's list in turn for `minute_count` minutes; 1% of users send an event."""
    batch_starts = count(0, USERS_PER_REQUEST)
    start_time = time.monotonic()

    def send_requests() -> None:
        with Client(api.base_url.port) as client:
            while time.monotonic() < start_time + 60 * minute_count:
                first_user = next(batch_starts) % USER_COUNT
                user_ids = list(range(first_user, first_user + USERS_PER_REQUEST))
                client.request_json("/recommend", {"user_ids": user_ids})
                if first_user % 100 == 0:
                    client.send_events(first_user % ITEM_COUNT, user_id=first_user)

    workers = find_worker_processes(api.process)
    print("| Minute | Lists served | Each worker, MiB | Redis, MiB |\n| --- | --- | --- | --- |")
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        futures = [pool.submit(send_requests) for _ in range(CLIENT_COUNT)]
        for minute in range(1, minute_count + 1):
            time.sleep(max(start_time + 60 * minute - time.monotonic(), 0))
            samples = api.get_metrics().items()
            list_count = sum(value for name, value in samples if name.startswith("lists_total"))
            worker_mib = ", ".join(f"{each.memory_info().rss / 2**20:.0f}" for each in workers)
            cache_mib = cache.info("memory")["used_memory"] / 2**20
            print(f"| {minute} | {list_count:,.0f} | {worker_mib} | {cache_mib:.0f} |", flush=True)
    for future in futures:
        future.result()


def measure_latency(api: Client, label: str) -> None:
    time.sleep(2)  # The service needs this long to detect a fault.
    requests = build_get_requests("recommend", range(0, USER_COUNT, 5))
    result = measure_load(str(api.base_url), requests, 5, warm_up_seconds=0)
    print(f"| {label} | {result.p99_ms:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("NEXTPICK_")]:
        del os.environ[name]
    with (
        TemporaryDirectory() as directory,
        run_postgres() as postgres,
        run_redis() as (redis_url, redis_process),
    ):
        database_url = create_postgres_database(postgres.url)
        shop = Nextpick(Path(directory), database_url=database_url, redis_url=redis_url)
        import_user_events(shop, range(TRAINED_USER_COUNT), events_per_user=10)
        shop.run_command("train")
        import_user_events(shop, range(TRAINED_USER_COUNT, USER_COUNT), events_per_user=2)
        with shop.run_server("--workers", 2) as api:
            measure_memory(api, redis.Redis.from_url(redis_url), options.minutes)
            print("\n| Dependencies | p99, ms |\n| --- | --- |")
            measure_latency(api, "all up")
            redis_process.send_signal(signal.SIGSTOP)
            measure_latency(api, "Redis suspended")
            redis_process.kill()
            measure_latency(api, "Redis killed")
            with postgres.suspend_processes():
                measure_latency(api, "and PostgreSQL suspended")
            postgres.stop_server()
            measure_latency(api, "and PostgreSQL stopped")


if __name__ == "__main__":
    main()
