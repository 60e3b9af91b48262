"""The cost of requests with filters, boosts and diversity caps, relative to plain requests."""

import argparse
import shutil
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

import numpy as np

from benchmarks.harness import (
    ROUND_COUNT,
    build_environment,
    build_get_requests,
    measure_load,
    serve_nextpick,
)
from storage.database import Database, open_database
from storage.repositories import catalogue, histories
from tests.support.service import API_KEY

ALL_RULES = {
    "filter": 'category not in ["c1", "c2"] and price < 60',
    "boost": '"sale" in tags ^ 2',
    "diversify": "brand:2",
}
CASES = {
    "plain": {},
    "filtered, boosted and diversified": ALL_RULES,
    "the same, with one item from each of 12 categories": ALL_RULES | {"diversify": "category"},
    "a filter that matches 0.1%": {"filter": "price < 0.1"},
    "with attributes": {"details": "true"},
    "explained": {"explain": "true"},
}


def add_item_attributes(database: Database) -> None:
    """Give every item in the event log of `database` synthetic attributes."""
    rng = np.random.default_rng(0)
    batches = histories.stream_columns(database, ["item_id"])
    item_ids = {item_id for batch in batches for item_id in batch["item_id"]}
    changes = [
        {
            "item_id": item_id,
            "attributes": {
                "category": f"c{min(rng.geometric(0.25), 14)}",
                "brand": f"b{rng.zipf(1.5) % 300}",
                "price": round(100 * rng.random(), 2),
                "tags": ["sale"] if rng.random() < 0.1 else [],
            },
        }
        for item_id in sorted(item_ids)
    ]
    catalogue.upsert_items(database, changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path, help="a home directory trained on a log of users")
    parser.add_argument("--seconds", type=int, default=3, help="the duration of each timed run")
    parser.add_argument("--rounds", type=int, default=ROUND_COUNT)
    options = parser.parse_args()

    rates = {label: [] for label in CASES}
    with TemporaryDirectory() as directory:
        home = shutil.copytree(options.home, Path(directory, "home"))
        database = open_database(f"sqlite:///{home}/nextpick.db")
        add_item_attributes(database)
        paths = build_get_requests("recommend", histories.read_user_keys(database))
        env = build_environment(home=home, api_key=API_KEY, cache_seconds=0, retrain_seconds=0)
        with serve_nextpick(env) as url:
            for label in [*CASES] * options.rounds:
                requests = [f"{path}&{urlencode(CASES[label])}" for path in paths]
                result = measure_load(url, requests, options.seconds, warm_up_seconds=1)
                rates[label].append(result.requests_per_second)
    print("| Request | Requests per second | Relative cost |\n| --- | --- | --- |")
    for label, runs in rates.items():
        print(f"| {label} | {median(runs):,.0f} | {median(rates['plain']) / median(runs):.2f} |")


if __name__ == "__main__":
    main()
