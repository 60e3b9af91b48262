"""Builds a `Dataset` from columns of events."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from domain.arrays import Array, BoolArray, IntArray, ValueIndexer, encode_pairs
from domain.attribute_encoder import AttributeEncoder
from domain.attributes import Attributes
from domain.dataset import Dataset
from domain.feedback import KNOWN_POSITIVE_TYPES, POSITIVE, Combination, interpret_histories
from domain.feedback_inference import describe_feedback, infer_interpretation
from domain.histories import NO_TIME
from domain.items import Item, select_representatives
from domain.timestamps import MICROSECONDS_PER_SECOND

SESSION_TIMEOUT = 30 * 60 * MICROSECONDS_PER_SECOND  # the inactivity that ends a session

SOURCE_COLUMNS = (
    "id",
    "user_key",
    "session_id",
    "order_id",
    "item_id",
    "type",
    "rating",
    "quantity",
    "value",
    "timestamp",
    "position",
)
_MISSING = 0  # the code of a missing user key, session id or order id

logger = logging.getLogger("nextpick.feedback")


class _EventColumns(NamedTuple):
    event_id: IntArray
    user_key: IntArray
    session: IntArray  # the code of the explicit session id
    order: IntArray
    item: IntArray
    combination: IntArray
    time: IntArray
    position: Array


class EncodedEvents(NamedTuple):
    columns: _EventColumns  # oldest first
    item_ids: list[str]  # by `columns.item`
    combinations: list[Combination]  # by `columns.combination`
    product_by_item: dict[str, str]


def encode_events(
    batches: Iterable[Mapping[str, Sequence[Any]]], product_by_item: dict[str, str]
) -> EncodedEvents | None:
    """Convert `batches` of `SOURCE_COLUMNS` to sorted arrays, or return None if there are none."""
    item_indexer = ValueIndexer()
    session_indexer = ValueIndexer(None)
    order_indexer = ValueIndexer(None)
    combination_indexer = ValueIndexer()

    def encode_batch(batch: Mapping[str, Sequence[Any]]) -> _EventColumns:
        product_ids = map(product_by_item.get, batch["item_id"], batch["item_id"], strict=False)
        combinations = zip(
            batch["type"], batch["rating"], batch["quantity"], batch["value"], strict=True
        )
        return _EventColumns(
            event_id=np.array(batch["id"]),
            user_key=np.array([key or _MISSING for key in batch["user_key"]]),
            session=session_indexer(batch["session_id"]),
            order=order_indexer(batch["order_id"]),
            item=item_indexer(product_ids),
            combination=combination_indexer(combinations),
            time=np.array([NO_TIME if time is None else time for time in batch["timestamp"]]),
            position=np.array([position or 0.0 for position in batch["position"]]),
        )

    if not (encoded_batches := [*map(encode_batch, batches)]):
        return None
    columns = _EventColumns._make(map(np.concatenate, zip(*encoded_batches, strict=True)))
    untimed_sessions = np.where(columns.time == NO_TIME, columns.session, 0)
    permutation = np.lexsort((columns.position, untimed_sessions, columns.time))
    return EncodedEvents(
        columns=_EventColumns._make(column[permutation] for column in columns),
        item_ids=[str(item_id) for item_id in item_indexer.indices],
        combinations=list(combination_indexer.indices),
        product_by_item=product_by_item,
    )


def build_dataset(
    events: EncodedEvents,
    items: Sequence[Item],
    user_attributes: Mapping[int, Attributes],
    reference: Dataset | None = None,
) -> Dataset:
    """Interpret `events` and encode the attributes as `reference` did, or else infer how."""
    columns = events.columns
    keys = np.where(columns.user_key == _MISSING, -columns.session, columns.user_key)
    user_keys, users = np.unique(keys, return_inverse=True)

    feedback_columns = events.combinations, columns.combination, users, columns.item
    interpretation = (
        reference.interpretation if reference else infer_interpretation(*feedback_columns)
    )
    feedback = interpret_histories(interpretation, *feedback_columns)
    logger.info("%s", describe_feedback(interpretation, feedback))

    combination_types = [type_name for type_name, *_ in events.combinations]
    item_attributes = {
        product_id: item.attributes for product_id, item in select_representatives(items).items()
    }
    user_rows = [user_attributes.get(key, {}) for key in user_keys.tolist()]
    item_rows = [item_attributes.get(item_id, {}) for item_id in events.item_ids]
    if reference:
        type_names = reference.type_names
        user_encoder = reference.user_attribute_encoder
        item_encoder = reference.item_attribute_encoder
    else:
        positive_combinations = columns.combination[feedback.strength == POSITIVE]
        type_names = _rank_positive_types(combination_types, positive_combinations)
        user_encoder = AttributeEncoder.from_rows(user_rows)
        item_encoder = AttributeEncoder.from_rows(item_rows)
    type_index = {name: index for index, name in enumerate(type_names)}
    type_indices = np.array([type_index.get(name, 0) for name in combination_types])

    is_sequenced = (columns.session != _MISSING) | (columns.time != NO_TIME)
    sessions = _assign_sessions(columns, users)
    sessions, baskets = _assign_baskets(sessions, users, columns.order, is_sequenced)
    return Dataset(
        event=columns.event_id,
        user=users,
        session=sessions,
        basket=baskets,
        order=columns.order,
        item=columns.item,
        type=type_indices[columns.combination],
        time=columns.time,
        position=columns.position,
        strength=feedback.strength.astype(np.float32),
        confidence=feedback.confidence.astype(np.float32),
        rating=feedback.rating,
        user_keys=user_keys,
        item_ids=events.item_ids,
        type_names=type_names,
        user_attributes=user_encoder.encode_rows(user_rows),
        item_attributes=item_encoder.encode_rows(item_rows),
        user_attribute_encoder=user_encoder,
        item_attribute_encoder=item_encoder,
        interpretation=interpretation,
        has_order=bool(is_sequenced.mean() >= 0.5),
        product_by_item=events.product_by_item,
    )


def _rank_positive_types(
    combination_types: list[str], positive_combinations: IntArray
) -> list[str]:
    """Return the types of the positive events, the most frequent first.

    `KNOWN_POSITIVE_TYPES` follow, so that the first purchase after training is not read as a view.
    """
    counts = np.bincount(positive_combinations, minlength=len(combination_types))
    count_by_type = Counter[str]()
    for type_name, count in zip(combination_types, counts.tolist(), strict=True):
        count_by_type[type_name] += count
    observed_types = sorted(+count_by_type, key=lambda name: (-count_by_type[name], name))
    return list(dict.fromkeys([*observed_types, *KNOWN_POSITIVE_TYPES]))


def _assign_sessions(columns: _EventColumns, users: IntArray) -> IntArray:
    """Return each event's session, numbered by start. `SESSION_TIMEOUT` applies without an id."""
    # A visitor who signs in keeps their session. Anonymous users have the lowest indices.
    session_users = np.zeros(columns.session.max() + 1, dtype=np.int64)
    np.maximum.at(session_users, columns.session, users)
    owners = np.where(columns.user_key == _MISSING, session_users[columns.session], users)
    keys = encode_pairs(owners, columns.session)
    permutation = np.argsort(keys, kind="stable")
    is_timeout = np.diff(columns.time[permutation]) > SESSION_TIMEOUT
    is_timeout &= columns.session[permutation][1:] == _MISSING
    is_start = np.append(True, (np.diff(keys[permutation]) != 0) | is_timeout)
    start_ranks: Array = np.argsort(np.argsort(permutation[is_start]))
    sessions = np.empty_like(permutation)
    sessions[permutation] = start_ranks[np.cumsum(is_start) - 1]
    return sessions


def _assign_baskets(
    sessions: IntArray, users: IntArray, orders: IntArray, is_sequenced: BoolArray
) -> tuple[IntArray, IntArray]:
    """Return each event's session and basket. An order moves to the session of its first line
    or, if that line has neither a timestamp nor a session id, to a session of its own.
    """
    has_order_id = orders != _MISSING
    if not has_order_id.any():
        return sessions, sessions
    keys = np.where(has_order_id, encode_pairs(users, orders), -1 - sessions)
    _, first_lines, baskets = np.unique(keys, return_index=True, return_inverse=True)
    _, session_starts = np.unique(sessions, return_index=True)
    basket_starts = np.where(
        is_sequenced[first_lines], session_starts[sessions[first_lines]], first_lines
    )
    _, sessions = np.unique(basket_starts[baskets], return_inverse=True)
    return sessions, baskets
