"""The duration and peak memory of `nextpick import`, on SQLite and on PostgreSQL.

python -m benchmarks.importing [ROWS...]
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import build_environment, run_command
from tests.support.servers import create_postgres_database, run_postgres

ROW_COUNTS = (1_000_000, 10_000_000)
WRITE_BATCH_SIZE = 100_000
ITEM_COUNT = 50_000
START_TIMESTAMP = 1_735_689_600
SECONDS_PER_YEAR = 31_536_000


def write_event_log(path: Path, row_count: int) -> None:
    """Write a year of events to `path`, with ten rows per user and distinct timestamps."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("user_id,item_id,event_type,timestamp,price\n")
        for start in range(0, row_count, WRITE_BATCH_SIZE):
            indices = np.arange(start, min(start + WRITE_BATCH_SIZE, row_count))
            seconds = START_TIMESTAMP + indices * SECONDS_PER_YEAR // row_count
            columns = (
                rng.integers(row_count // 10, size=len(indices)),
                (ITEM_COUNT * rng.random(len(indices)) ** 3).astype(int),
                rng.choice(["view", "cart", "purchase"], len(indices), p=[0.85, 0.1, 0.05]),
                seconds.astype("datetime64[s]").astype(str),
            )
            rows = zip(*(column.tolist() for column in columns), strict=True)
            file.writelines(
                f"u{user},sku-{item},{event_type},{timestamp}Z,{item % 90 + 1}.50\n"
                for user, item, event_type, timestamp in rows
            )


def main() -> None:
    print("| Database | Rows | Seconds | Peak MB |\n| --- | --- | --- | --- |")
    for row_count in map(int, sys.argv[1:] or ROW_COUNTS):
        with TemporaryDirectory() as directory, run_postgres() as server:
            path = Path(directory, "log.csv")
            write_event_log(path, row_count)
            database_urls = {"SQLite": "", "PostgreSQL": create_postgres_database(server.url)}
            for label, url in database_urls.items():
                env = build_environment(home=Path(directory, label), database_url=url)
                stdout, seconds, peak_memory_bytes = run_command(env, "import", path, "--json")
                assert json.loads(stdout)["stored"] == row_count
                megabytes = peak_memory_bytes / 2**20
                print(f"| {label} | {row_count:,} | {seconds:.1f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
