"""The request path of every list and prediction: load histories, score queries, encode them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import orjson
from sqlalchemy import Connection

from app.errors import InvalidOptionError, OverloadedError
from app.monitoring import metrics
from app.serving.model_manager import ModelManager
from app.serving.preparation import PreparedRequest, prepare_request
from app.serving.requests import ListRequest
from app.serving.response_size import SizeBudget
from app.serving.responses import (
    EncodedResponse,
    ExplainedItem,
    ScoredQuery,
    build_response,
    encode_cache_entry,
)
from domain.feedback import ITEM_ID_INDEX, NEUTRAL, Feedback, build_view_event, get_strength
from engine.cursors import decode_cursor
from engine.explanations import Attributions, compute_attributions, explain_item
from engine.queries import NO_USER_KEY, Query
from engine.recommender import Recommender
from storage.cache import Cache
from storage.database import Database
from storage.errors import DatabaseDownError
from storage.repositories.catalogue import read_user_attributes
from storage.repositories.histories import (
    Revisions,
    StoredHistories,
    create_empty_histories,
    read_revisions,
    read_stored_histories,
)

_MAX_CACHED_BYTES = 2**20  # a larger list would evict many others, and time out in Redis
_DATABASE_TIMEOUT_SECONDS = 5  # for one connection that hangs while the health check passes
_OUTAGE_REVISIONS = Revisions(
    store_revision="", active_version=None, catalogue_serial=0, users={}, sessions={}
)

logger = logging.getLogger("nextpick")

type ScoredQueries = Mapping[str, ScoredQuery | ExplainedItem]  # by cache key


class LoadedBatch(NamedTuple):
    """The output of `load_histories`: all that the later stages need from the database."""

    requests: list[PreparedRequest | Exception]  # in input order
    cached_entries: dict[str, bytes]  # by cache key
    misses: dict[str, PreparedRequest]  # by cache key, so equal requests are scored once
    histories: StoredHistories  # of the misses
    is_database_down: bool = False


class RecommendationService:
    """Turns a batch of requests into JSON. It runs on one thread, off the event loop."""

    def __init__(self, database: Database, cache: Cache, model_manager: ModelManager) -> None:
        self._database = database
        self._cache = cache
        self._model_manager = model_manager

    def process_requests(
        self, requests: Sequence[ListRequest]
    ) -> list[EncodedResponse | Exception]:
        """Return the response to each of `requests`, or the error that rejects it."""
        batch = self.load_histories(requests)
        return self.encode_responses(batch, self.score_queries(batch))

    def load_histories(self, requests: Sequence[ListRequest]) -> LoadedBatch:
        """Look `requests` up in the cache, and read the histories of the misses.

        During a database outage, every request is a miss with an empty history.
        """
        try:
            with self._database.open_connection(_DATABASE_TIMEOUT_SECONDS) as connection:
                return self._read_batch(connection, requests)
        except DatabaseDownError as error:
            if not self._database.outage:  # the health check logs an outage
                logger.warning("%s", error)
        prepared = self._prepare_requests(requests, _OUTAGE_REVISIONS)
        misses = _index_by_cache_key(prepared)
        return LoadedBatch(prepared, {}, misses, create_empty_histories(), is_database_down=True)

    def score_queries(self, batch: LoadedBatch) -> ScoredQueries:
        """Score the cache misses of `batch`, with one call for each recommender."""
        scored: dict[str, ScoredQuery | ExplainedItem] = {}
        queries_by_recommender = defaultdict[Recommender, dict[str, Query]](dict)
        for key, prepared in batch.misses.items():
            query = self._build_query(prepared, batch.histories)
            if prepared.request.kind == "explain":
                scored[key] = _explain_requested_item(prepared, query)
            else:
                queries_by_recommender[prepared.recommender][key] = query
        for recommender, queries in queries_by_recommender.items():
            results = recommender.run_queries([*queries.values()])
            for (key, query), result in zip(queries.items(), results, strict=True):
                attributions: Sequence[Attributions] = ()
                if batch.misses[key].resolved.options["explain"]:
                    item_ids = [item_id for item_id, _ in result.items]
                    attributions = compute_attributions(recommender, query, item_ids)
                scored[key] = ScoredQuery(query, result, attributions)
        return scored

    def encode_responses(
        self, batch: LoadedBatch, scored: ScoredQueries
    ) -> list[EncodedResponse | Exception]:
        """Encode and cache `scored`, and return a response or an error for each request."""
        new_entries = _encode_entries(batch, scored)
        if not batch.is_database_down:
            # An untrained recommender changes without a version name to distinguish it.
            if self._model_manager.recommender.name:
                self._cache.put_many(_select_cacheable(new_entries))
            _record_cache_lookups(batch)
        degraded = self._list_degraded_dependencies(batch)
        suffix = b',"degraded":%b' % orjson.dumps(degraded)
        responses = _build_responses(batch, batch.cached_entries | new_entries, suffix)
        _record_responses(responses, degraded)
        return responses

    def _read_batch(self, connection: Connection, requests: Sequence[ListRequest]) -> LoadedBatch:
        # Revisions are read before histories, so an entry can be newer than its key, never older.
        user_ids = {
            user_id for request in requests if (user_id := request.user_id or request.viewer_id)
        }
        session_ids = {request.session_id for request in requests if request.session_id}
        revisions = read_revisions(self._database, connection, user_ids, session_ids)
        self._model_manager.refresh_state(connection, revisions)
        prepared = self._prepare_requests(requests, revisions)
        misses = _index_by_cache_key(prepared)
        keys = [*misses]
        lookups = zip(keys, self._cache.get_many(keys), strict=True)
        cached_entries = {key: entry for key, entry in lookups if entry}
        for key in cached_entries:
            del misses[key]
        histories = self._read_histories(connection, misses.values())
        return LoadedBatch(prepared, cached_entries, misses, histories)

    def _prepare_requests(
        self, requests: Sequence[ListRequest], revisions: Revisions
    ) -> list[PreparedRequest | Exception]:
        return [prepare_request(request, revisions, self._model_manager) for request in requests]

    def _read_histories(
        self, connection: Connection, misses: Collection[PreparedRequest]
    ) -> StoredHistories:
        user_keys = {miss.user_key for miss in misses} - {NO_USER_KEY}
        session_ids = {miss.request.session_id for miss in misses if miss.request.session_id}
        histories = read_stored_histories(self._database, connection, user_keys, session_ids)
        if any(miss.recommender.uses_user_attributes for miss in misses):
            histories.attributes.update(read_user_attributes(self._database, connection, user_keys))
        return histories

    def _build_query(self, prepared: PreparedRequest, histories: StoredHistories) -> Query:
        request = prepared.request
        options = prepared.resolved.options
        context_events: list[Feedback] = []
        if request.session_id:
            context_events = histories.sessions[request.session_id]
        elif request.item_ids and request.kind != "explain":
            context_events = [*map(build_view_event, request.item_ids)]
        user_key = prepared.user_key
        history = histories.users[user_key]
        seen_items = []
        if user_key != NO_USER_KEY and not request.user_id:  # a viewer of a non-personalised list
            seen_items = _find_seen_items(prepared.recommender, history)
            user_key = NO_USER_KEY
            history = []
        previous_page_items: Sequence[str] = ()
        if cursor := options["cursor"]:
            previous_page_items = self._model_manager.cursors.find_item_ids(decode_cursor(cursor))
        return Query(
            kind="recommend" if request.kind == "explain" else request.kind,
            k=options["k"],
            seen=options["seen"],
            exclude=options["exclude"],
            user_key=user_key,
            history=history,
            attributes=histories.attributes[user_key],
            context_events=context_events,
            mode=options["mode"],
            rules=prepared.resolved.rules,
            previous_page_items=previous_page_items,
            now=prepared.resolved.now,
            user_seen_items=seen_items,
        )

    def _list_degraded_dependencies(self, batch: LoadedBatch) -> list[str]:
        is_degraded = {
            "database": batch.is_database_down,
            "cache": self._cache.is_down,
            "model": self._model_manager.is_stale,
        }
        return [name for name in is_degraded if is_degraded[name]]


def _index_by_cache_key(requests: list[PreparedRequest | Exception]) -> dict[str, PreparedRequest]:
    return {
        prepared.cache_key: prepared
        for prepared in requests
        if isinstance(prepared, PreparedRequest)
    }


def _find_seen_items(recommender: Recommender, history: Sequence[Feedback]) -> list[str]:
    """Return the items with positive or negative feedback in `history`."""
    interpretation = recommender.get_view("recommend").pipeline.interpretation
    events = (event for event in history if get_strength(interpretation, event) != NEUTRAL)
    return [*{event[ITEM_ID_INDEX] for event in events}]


def _explain_requested_item(prepared: PreparedRequest, query: Query) -> ExplainedItem:
    (item_id,) = prepared.request.item_ids
    explanation = explain_item(prepared.recommender, query, item_id)
    (attributions,) = compute_attributions(prepared.recommender, query, [item_id])
    return ExplainedItem(item_id, explanation, attributions)


def _encode_entries(batch: LoadedBatch, scored: ScoredQueries) -> dict[str, bytes | Exception]:
    entries: dict[str, bytes | Exception] = {}
    budget = SizeBudget()
    for key, scored_query in scored.items():
        try:
            entries[key] = encode_cache_entry(batch.misses[key], scored_query, budget)
        except (InvalidOptionError, OverloadedError) as error:
            entries[key] = error.with_traceback(None)  # its frames reference the partial list
    return entries


def _select_cacheable(entries: Mapping[str, bytes | Exception]) -> dict[str, bytes]:
    return {
        key: entry
        for key, entry in entries.items()
        if isinstance(entry, bytes) and len(entry) <= _MAX_CACHED_BYTES
    }


def _build_responses(
    batch: LoadedBatch, entries: Mapping[str, bytes | Exception], suffix: bytes
) -> list[EncodedResponse | Exception]:
    responses: list[EncodedResponse | Exception] = []
    budget = SizeBudget()
    for prepared in batch.requests:
        if isinstance(prepared, Exception):
            responses.append(prepared)
        elif isinstance(entry := entries[prepared.cache_key], Exception):
            responses.append(entry)
        else:
            try:
                budget.consume_bytes(len(entry), len(entry), prepared.request.max_bytes)
                responses.append(build_response(prepared, entry, suffix))
            except (InvalidOptionError, OverloadedError) as error:
                responses.append(error.with_traceback(None))
    return responses


def _record_cache_lookups(batch: LoadedBatch) -> None:
    is_hit = [
        prepared.cache_key in batch.cached_entries
        for prepared in batch.requests
        if isinstance(prepared, PreparedRequest)
    ]
    metrics.cache_lookups["hit"].inc(is_hit.count(True))
    metrics.cache_lookups["miss"].inc(is_hit.count(False))


def _record_responses(responses: list[EncodedResponse | Exception], degraded: list[str]) -> None:
    summaries = [response.summary for response in responses if not isinstance(response, Exception)]
    sources = Counter(orjson.loads(summary)["source"] for summary in summaries if summary)
    for source, list_count in sources.items():
        metrics.lists_served[source].inc(list_count)
    for dependency in degraded:
        metrics.degraded_responses[dependency].inc(len(summaries))
