"""Computes the lists of GET /recommend for batches of users, in parallel processes."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from secrets import token_hex
from typing import NamedTuple

import torch

from app.admin.models import require_version
from app.batch.output import encode_csv_rows
from app.serving.loading import load_recommender
from app.serving.requests import Options, resolve_options
from engine.catalogue.catalogue import Catalogue
from engine.queries import Query
from engine.recommender import Recommender
from storage.database import Database, create_database_client
from storage.model_store.store import ModelStore
from storage.repositories import scenarios, users
from storage.repositories.catalogue import read_all_items, read_removed_attributes

_PENDING_BATCHES_PER_PROCESS = 2


@dataclass(frozen=True)
class BatchSpec:
    """Everything that a worker process, on any machine, needs in order to score a batch."""

    database_url: str = field(repr=False)
    model_store_root: Path | str
    device: torch.device
    version: str
    explicit_options: Options = field(hash=False)
    escape_formulas: bool
    run_id: str = field(default_factory=token_hex)  # makes a later run reload the catalogue


class BatchContext(NamedTuple):
    database: Database
    recommender: Recommender
    query_template: Query


def score_batch(spec: BatchSpec, user_ids: Sequence[str]) -> bytes:
    """Return the lists of `user_ids` as CSV rows."""
    context = load_batch_context(spec)
    queries = load_user_queries(context.database, user_ids, context.query_template)
    results = context.recommender.run_queries(queries)
    return encode_csv_rows(user_ids, results, escape_formulas=spec.escape_formulas)


def load_user_queries(database: Database, user_ids: Sequence[str], template: Query) -> list[Query]:
    """Return a copy of `template` for each of `user_ids`, with the user's current history."""
    queries = {
        user_id: template._replace(user_key=key, history=history, attributes=attributes)
        for user_id, (key, history, attributes) in users.read_user_profiles(
            database, user_ids
        ).items()
    }
    return [queries.get(user_id, template) for user_id in user_ids]


def score_batches(
    spec: BatchSpec, batches: Iterable[Sequence[str]], process_count: int
) -> Iterator[bytes]:
    """Yield the CSV rows of each of `batches`, in order, using up to `process_count` processes."""
    torch.set_num_threads(1)
    # The model is loaded before the fork, so that the child processes share its memory.
    database = load_batch_context(spec).database
    gc.freeze()  # otherwise a collection would write to the shared pages, which copies them
    gc.set_threshold(20_000)
    if process_count == 1 or spec.device.type != "cpu":  # CUDA is not fork-safe
        yield from map(partial(score_batch, spec), batches)
        return
    database.engine.dispose()  # connections are not fork-safe
    executor = ProcessPoolExecutor(
        process_count, multiprocessing.get_context("fork"), initializer=_initialise_worker
    )
    try:
        executor.submit(int)  # forks the workers before `batches` opens a connection
        buffer_size = _PENDING_BATCHES_PER_PROCESS * process_count
        yield from executor.map(partial(score_batch, spec), batches, buffersize=buffer_size)
    except BrokenProcessPool:
        raise OSError("a process was killed; if it lacked memory, lower --workers") from None
    finally:
        executor.shutdown(cancel_futures=True)


@lru_cache(1)
def load_batch_context(spec: BatchSpec) -> BatchContext:
    """Load the model version and the catalogue of `spec`, once per process."""
    database = create_database_client(spec.database_url)
    store = ModelStore(spec.model_store_root)
    record = require_version(database, spec.version)
    catalogue = Catalogue()
    catalogue.update_items(read_all_items(database))
    artifacts = {directory: store.load_artifact(directory) for directory in record.directories}
    recommender = load_recommender(record, artifacts, catalogue, spec.device)
    with database.open_connection() as connection:
        catalogue.set_removed_names(read_removed_attributes(connection))
        saved_scenarios = scenarios.read_scenarios(connection)
    options, rules, now = resolve_options(spec.explicit_options, saved_scenarios, catalogue)
    query_template = Query("recommend", k=options["k"], seen=options["seen"], rules=rules, now=now)
    return BatchContext(database, recommender, query_template)


def _initialise_worker() -> None:
    """Leave SIGINT to the parent process, and exit when the parent exits."""

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, daemon=True).start()
