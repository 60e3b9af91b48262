"""Encodes query results as JSON.

A cache entry has two lines: the response body, and a summary for the served-list log. The body
lacks its closing brace, because the fields that differ between requests are appended to it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from app.serving.preparation import PreparedRequest
from app.serving.response_size import SizeBudget
from engine.catalogue.catalogue import Catalogue
from engine.cursors import decode_cursor, encode_cursor
from engine.explanations import REASON_DESCRIPTIONS, Attributions, Explanation
from engine.queries import Query, QueryResult

_MAX_LOGGED_ITEMS = 100


class ScoredQuery(NamedTuple):
    query: Query
    result: QueryResult
    attributions: Sequence[Attributions]  # for each item of `result`, with the `explain` option


class ExplainedItem(NamedTuple):
    item_id: str
    explanation: Explanation
    attributions: Attributions


class LogFields(NamedTuple):
    """Columns of the served-list log, in the table's order."""

    viewer_id: str | None
    kind: str
    scenario: str | None = None
    experiment: str | None = None
    arm: str | None = None


class EncodedResponse(NamedTuple):
    body: bytes
    summary: bytes  # empty for predictions and explanations, which are not logged
    log_fields: LogFields
    session_id: str | None = None  # set if the arm was assigned by session

    def finalize_body(self, request_id: str) -> bytes:
        return b'%b,"request_id":"%b"}' % (self.body, request_id.encode())


def encode_cache_entry(
    prepared: PreparedRequest, scored: ScoredQuery | ExplainedItem, budget: SizeBudget
) -> bytes:
    """Encode `scored`. Item attributes count against `budget`, which raises if they exceed it."""
    if isinstance(scored, ExplainedItem):
        return _encode_explanation(scored, prepared.recommender.name)
    if scored.query.kind == "predict":
        return _encode_predictions(scored.result, prepared.recommender.name)
    return _encode_list(prepared, scored, budget)


def build_response(prepared: PreparedRequest, entry: bytes, suffix: bytes) -> EncodedResponse:
    """Append `suffix`, and the experiment arm of `prepared`, to the body in the cache `entry`."""
    request = prepared.request
    body, _, summary = entry.partition(b"\n")
    experiment = None
    arm = None
    session_id = None
    if assignment := prepared.arm_assignment:
        experiment = assignment.design.name
        arm = assignment.arm.name
        session_id = None if request.viewer_id else request.session_id
        suffix += b',"experiment":%b' % orjson.dumps({"name": experiment, "arm": arm})
    log_fields = LogFields(request.viewer_id, request.kind, prepared.scenario, experiment, arm)
    return EncodedResponse(body + suffix, summary, log_fields, session_id)


def round_score(score: float) -> float:
    return round(score * 1e6) / 1e6  # `round(score, 6)` converts to decimal text, which is slow


def _encode_list(prepared: PreparedRequest, scored: ScoredQuery, budget: SizeBudget) -> bytes:
    query, result, attributions = scored
    recommender = prepared.recommender
    options = prepared.resolved.options
    items: list[dict[str, Any]] = [
        {"item_id": item_id, "score": round_score(score)} for item_id, score in result.items
    ]
    if options["explain"]:
        _add_explanations(items, result, attributions)
    if options["details"]:
        _add_attributes(items, recommender.catalogue, budget, prepared.request.max_bytes)
    body: dict[str, Any] = {
        "items": items,
        "source": result.source,
        "model_version": recommender.name,
        "next_cursor": _build_next_cursor(query, result, options["cursor"]),
    }
    if query.kind != "recommend":
        body["unknown_items"] = result.unknown_items
    summary = {
        "source": result.source,
        "model_version": recommender.name,
        "items": [item_id for item_id, _ in result.items[:_MAX_LOGGED_ITEMS]],
    }
    return b"%b\n%b" % (orjson.dumps(body)[:-1], orjson.dumps(summary))


def _encode_predictions(result: QueryResult, version: str | None) -> bytes:
    items = [
        {"item_id": item_id, "rating": round(rating, 4), "decision": decision}
        for (item_id, rating), decision in zip(result.items, result.decisions, strict=True)
    ]
    body = {"items": items, "model_version": version, "unknown_items": result.unknown_items}
    return orjson.dumps(body)[:-1]


def _encode_explanation(explained: ExplainedItem, version: str | None) -> bytes:
    explanation = explained.explanation
    body = {
        "item_id": explained.item_id,
        "shown": explanation.shown,
        "reason": explanation.reason,
        "rank": explanation.rank,
        "detail": REASON_DESCRIPTIONS[explanation.reason],
        "because": _format_attributions(explained.attributions),
        "model_version": version,
    }
    return orjson.dumps(body)[:-1]


def _add_explanations(
    items: list[dict[str, Any]], result: QueryResult, attributions: Sequence[Attributions]
) -> None:
    reasons = result.reasons or [result.source] * len(items)
    for item, reason, item_attributions in zip(items, reasons, attributions, strict=True):
        item["reason"] = reason
        item["because"] = _format_attributions(item_attributions) if reason == "model" else []


def _add_attributes(
    items: list[dict[str, Any]], catalogue: Catalogue, budget: SizeBudget, max_bytes: int
) -> None:
    """Encode one item at a time, so that a list over `max_bytes` is rejected before it is built."""
    list_bytes = 0
    for item in items:
        row = catalogue.row_by_item_id.get(item["item_id"])
        encoded = orjson.dumps({} if row is None else dict(catalogue.attributes[row]))
        list_bytes += len(encoded)
        budget.consume_bytes(len(encoded), list_bytes, max_bytes)
        item["attributes"] = orjson.Fragment(encoded)


def _format_attributions(attributions: Attributions) -> list[dict[str, Any]]:
    return [
        {"item_id": item_id, "contribution": round(contribution, 6)}
        for item_id, contribution in attributions
    ]


def _build_next_cursor(query: Query, result: QueryResult, cursor: str | None) -> str | None:
    """Return None on the last page. A page that `diversify` shortened may have a next one."""
    is_last_page = len(result.items) < (1 if query.rules.diversity_caps else query.k)
    if is_last_page or query.kind == "rank":
        return None
    previous_pages = decode_cursor(cursor) if cursor else b""
    return encode_cursor(previous_pages, [item_id for item_id, _ in result.items])
