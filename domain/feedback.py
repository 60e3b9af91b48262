"""The interpretation of events as positive, neutral or negative feedback."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple

import numpy as np

from domain.arrays import Array, IntArray, encode_pairs

# An event's item id, type, rating, quantity, timestamp, position and value. It is no NamedTuple,
# since serving decodes thousands per request from JSON and must not convert each one.
Feedback = tuple[str, str, float | None, float | None, int | None, float | None, float | None]
ITEM_ID_INDEX: Final = 0
TIMESTAMP_INDEX: Final = 4
Combination = tuple[str, float | None, float | None, float | None]  # type, rating, quantity, value
RatingKind = Literal["unsigned", "signed", "counts"]

POSITIVE = 1.0
NEUTRAL = 0.0
NEGATIVE = -1.0
# These bound the influence of one count.
_MIN_CONFIDENCE = 0.25
_MAX_CONFIDENCE = 3.0
# Event roles. A commitment is a purchase or a positive rating; an addition is to a cart or a
# wishlist.
_OTHER, _COMMITMENT, _ADDITION, _REMOVAL = range(4)

DEFAULT_TYPE_WEIGHTS = {
    "view": 1.0,
    "like": 3.0,
    "cart": 3.0,
    "purchase": 5.0,
}  # an unknown type is a view

_SYNONYMS = {
    "view": """viewed views view_item view_product view_content product_view product_viewed
        item_view page_view pv detail detail_page_view click clicked clicks select_item
        product_click product_clicked read watch play listen visit open""",
    "like": """liked rating rate review star favorite favourite fav bookmark save share wishlist
        add_to_wishlist product_added_to_wishlist""",
    "cart": """carts add_to_cart added_to_cart add_cart cart_add add_to_basket basket add_to_bag
        product_added product_added_to_cart view_cart begin_checkout checkout checkout_started
        initiate_checkout add_shipping_info add_payment_info""",
    "purchase": """purchased purchases buy bought order orders ordered transaction sale paid
        order_completed order_placed placed_order ordered_product checkout_completed
        purchase_complete ecommerce_purchase in_app_purchase conversion""",
    "impression": """impressions view_item_list view_promotion view_search_results
        product_impression product_list_viewed promotion_viewed shown displayed exposure""",
    "remove_from_cart": """removed_from_cart remove_cart cart_remove remove_from_basket
        remove_from_bag remove_from_wishlist product_removed product_removed_from_cart
        product_removed_from_wishlist""",
    "dislike": """disliked unlike thumbs_down downvote not_interested hide unfavorite unfavourite
        return returns returned product_returned order_returned
        refund refunds refunded partially_refunded order_refunded refunded_order chargeback
        cancel cancelled canceled cancellation cancelation cancel_order order_cancelled
        order_canceled cancelled_order canceled_order void voided""",
}
# The kind of each known event type. `AddToCart` is stored as `addtocart`.
_KINDS = {
    spelling: kind
    for kind, names in _SYNONYMS.items()
    for name in (kind, *names.split())
    for spelling in (name, name.replace("_", ""))
}
KNOWN_POSITIVE_TYPES = [name for name, kind in _KINDS.items() if kind in DEFAULT_TYPE_WEIGHTS]


def get_type_names(*kinds: str) -> list[str]:
    """Return every known event type of the given `kinds`. `dislike` includes cart removals."""
    selected = {*kinds, "remove_from_cart"} if "dislike" in kinds else kinds
    return [name for name, kind in _KINDS.items() if kind in selected]


def get_event_kind(type_name: str) -> str:
    """Return the kind of `type_name`, such as `purchase` for `buy`, or `view` if it is unknown."""
    return _KINDS.get(type_name, "view")


def build_view_event(item_id: str) -> Feedback:
    return item_id, "view", None, None, None, None, None


def get_type_weight(type_name: str, overrides: Mapping[str, float]) -> float:
    """Return the weight of `type_name` or its kind in `overrides`, or else the default weight."""
    kind = get_event_kind(type_name)
    return overrides.get(type_name, overrides.get(kind, DEFAULT_TYPE_WEIGHTS[kind]))


@dataclass(frozen=True)
class Interpretation:
    """The rules by which the ratings, counts and quantities of a log are interpreted.

    They are inferred at training time and stored with the model, which applies them to live events.
    """

    rating_kind: RatingKind = "unsigned"
    rating_scale: float = 5.0  # the top of the nominal scale
    # Ratings are clipped to the range that several actors have used.
    minimum_rating: float = 0.0
    maximum_rating: float = 5.0
    unrated_code: float | None = None  # the `rating` that means unrated, such as 0
    # For each event type that carries counts, the count that has a confidence of 1.
    median_counts: Mapping[str, float] = field(default_factory=dict)
    void_kinds: Sequence[str] = ("purchase",)  # the event kinds that quantity=0 makes neutral
    # In version 1 `value` is ignored, and a cart removal is negative even after a purchase.
    version: int = 2


class InterpretedEvent(NamedTuple):
    """The interpretation of one event, independent of the rest of its history."""

    strength: float  # POSITIVE, NEGATIVE or NEUTRAL; only NEUTRAL does not count as seen
    rating: float = math.nan
    confidence: float = 1.0  # multiplies the weight of the event type
    role: int = _OTHER


class InterpretedEvents(NamedTuple):
    strength: Array
    rating: Array
    confidence: Array


def get_strength(interpretation: Interpretation, event: Feedback) -> float:
    """Return POSITIVE, NEGATIVE or NEUTRAL for `event`, independent of its history."""
    _, type_name, rating, quantity, _, _, value = event
    return interpret_event(interpretation, type_name, rating, quantity, value).strength


def interpret_event(
    interpretation: Interpretation,
    type_name: str,
    rating: float | None = None,
    quantity: float | None = None,
    value: float | None = None,
) -> InterpretedEvent:
    """Apply `interpretation` to an event's `type_name`, `rating`, `quantity` and `value`."""
    kind = get_event_kind(type_name)
    count = value if interpretation.version > 1 else None
    if interpretation.rating_kind == "counts" and rating is not None:
        count = rating
        rating = None
    rating = _get_valid_rating(interpretation, type_name, rating)
    clipped_rating = math.nan
    if rating is not None:
        clipped_rating = min(
            max(rating, interpretation.minimum_rating), interpretation.maximum_rating
        )
    if kind == "impression":
        return InterpretedEvent(NEUTRAL, clipped_rating)
    if kind == "remove_from_cart":
        role = _REMOVAL if interpretation.version > 1 else _OTHER
        return InterpretedEvent(NEGATIVE, clipped_rating, role=role)
    is_low_rating = rating is not None and not _is_positive_rating(interpretation, rating)
    if kind == "dislike" or is_low_rating or (quantity or 0) < 0 or (count or 0) < 0:
        return InterpretedEvent(NEGATIVE, clipped_rating)
    if quantity == 0 and rating is None and kind in interpretation.void_kinds:
        return InterpretedEvent(NEUTRAL)
    if kind == "purchase" or rating is not None:
        role = _COMMITMENT
    else:
        role = _ADDITION if kind in ("cart", "like") else _OTHER
    if count is None or not (median := interpretation.median_counts.get(type_name)):
        return InterpretedEvent(POSITIVE, clipped_rating, role=role)
    confidence = min(max(math.log2(1 + count / median), _MIN_CONFIDENCE), _MAX_CONFIDENCE)
    return InterpretedEvent(POSITIVE if count else NEUTRAL, clipped_rating, confidence, role)


def _get_valid_rating(
    interpretation: Interpretation, type_name: str, rating: float | None
) -> float | None:
    """Return `rating`, or None for the 0 or the code, such as 99, of an unrated event."""
    if rating is None or rating == interpretation.unrated_code:
        return None
    is_placeholder = rating == 0 and type_name != "rating"
    return None if is_placeholder or abs(rating) > 2 * interpretation.rating_scale else rating


def _is_positive_rating(interpretation: Interpretation, rating: float) -> bool:
    if interpretation.rating_kind == "signed":
        return rating > 0
    return rating >= interpretation.rating_scale / 2


def interpret_histories(
    interpretation: Interpretation,
    combinations: Iterable[Combination],
    combination_index: IntArray,
    owner: IntArray,
    item: IntArray,
) -> InterpretedEvents:
    """Apply `interpretation` to events that are oldest first per owner, in training and serving.

    There are few distinct `combinations` of type, rating, quantity and value, so each is
    interpreted once. `combination_index`, `owner` and `item` have one entry per event.
    """
    interpreted = [interpret_event(interpretation, *combination) for combination in combinations]
    table = np.array(interpreted, dtype=np.float64).reshape(-1, len(InterpretedEvent._fields)).T
    strengths, ratings, confidences, roles = table
    strength = strengths[combination_index]
    if any(event.role == _REMOVAL for event in interpreted):
        role = roles.astype(np.int8)[combination_index]
        strength[_find_reverted_additions(role, encode_pairs(owner, item))] = NEUTRAL
    return InterpretedEvents(strength, ratings[combination_index], confidences[combination_index])


def _find_reverted_additions(role: Array, pair: IntArray) -> IntArray:
    """Return the indices of the removals that follow a commitment, and of the reverted additions.

    `role` and `pair`, the (owner, item) key, have one entry per event. Any other removal remains
    negative.
    """
    events = np.flatnonzero(role != _OTHER)
    events = events[np.argsort(pair[events], kind="stable")]
    role = role[events]
    pair = pair[events]
    # A segment starts at each commitment, and at the first event of each (owner, item) pair.
    is_start = role == _COMMITMENT
    is_start[:1] = True
    is_start[1:] |= pair[1:] != pair[:-1]
    segment = np.cumsum(is_start) - 1
    is_committed = (role[is_start] == _COMMITMENT)[segment]
    removals = np.flatnonzero(role == _REMOVAL)
    last_removal = np.full(len(events), -1)
    np.maximum.at(last_removal, segment[removals], removals)
    is_reverted = is_committed & ~is_start & (np.arange(len(events)) <= last_removal[segment])
    reverted: IntArray = events[is_reverted]
    return reverted
