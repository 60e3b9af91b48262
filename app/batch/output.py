"""Writes recommendation lists as CSV or Parquet."""

import csv
import glob
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from app.serving.responses import round_score
from engine.queries import QueryResult
from storage.model_store.local import fsync_paths
from storage.spreadsheets import escape_formula

_COLUMN_TYPES = {
    "user_id": "VARCHAR",
    "rank": "INTEGER",
    "item_id": "VARCHAR",
    "score": "DOUBLE",
    "source": "VARCHAR",
}
CSV_HEADER = f"{','.join(_COLUMN_TYPES)}\n".encode()


def encode_csv_rows(
    user_ids: Sequence[str], results: Sequence[QueryResult], *, escape_formulas: bool
) -> bytes:
    """Return one CSV row per item of `results`, which has one entry for each of `user_ids`."""
    encode_id = escape_formula if escape_formulas else str
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        (user_id, rank, encode_id(item_id), round_score(score), result.source)
        for user_id, result in zip(map(encode_id, user_ids), results, strict=True)
        for rank, (item_id, score) in enumerate(result.items, 1)
    )
    return buffer.getvalue().encode()


def write_output_file(path: Path, csv_chunks: Iterable[bytes]) -> None:
    """Atomically and durably replace `path` with `csv_chunks`, in the format of its suffix."""
    with TemporaryDirectory(prefix=".unfinished-", dir=path.absolute().parent) as directory:
        temporary_path = Path(directory, "lists.csv")
        with temporary_path.open("wb") as stream:
            stream.write(CSV_HEADER)
            stream.writelines(csv_chunks)
        if is_parquet(path):
            temporary_path = _convert_to_parquet(temporary_path)
        fsync_paths(temporary_path)
        temporary_path.replace(path)
    fsync_paths(path.parent)


def is_parquet(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".parquet"


def _convert_to_parquet(csv_path: Path) -> Path:
    import duckdb

    parquet_path = csv_path.with_suffix(".parquet")
    try:
        # With one thread, DuckDB streams the rows and preserves their order.
        with duckdb.connect(config={"threads": 1}) as connection:
            connection.execute("SET enable_progress_bar = false")
            connection.read_csv(
                glob.escape(str(csv_path)),
                columns=_COLUMN_TYPES,
                header=True,
                auto_detect=False,
                hive_partitioning=False,
            ).write_parquet(str(parquet_path), compression="zstd")
    except duckdb.IOException as error:
        raise OSError(str(error)) from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # how DuckDB reports SIGINT
            raise KeyboardInterrupt from None
        raise
    return parquet_path
