"""Inferring an `Interpretation` from a log. Each actor has the same total weight."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from domain.arrays import Array, BoolArray, IntArray, ValueIndexer, encode_pairs
from domain.feedback import (
    DEFAULT_TYPE_WEIGHTS,
    ITEM_ID_INDEX,
    POSITIVE,
    Combination,
    Feedback,
    Interpretation,
    InterpretedEvents,
    get_event_kind,
)

_RATING_SCALES = (5.0, 10.0, 20.0, 50.0, 100.0)
_OUTLIER_SHARE = 0.02  # of the ratings at each end, which do not affect the scale
_MIN_NEGATIVE_SHARE = 0.01  # of the ratings, for a scale to be signed
# On a rating scale most ratings are in the upper half. Counts have a long, thin tail there.
_MIN_UPPER_HALF_SHARE = 0.25
_MIN_UPPER_HALF_SHARE_WITH_TAIL = 0.4
_MIN_ACTOR_COUNT = 10  # for the shape of a distribution to be evidence
_MIN_COUNT_SHARE = 0.25  # of a type's events that need a count, or 0 is only a placeholder
_MAX_COUNT_TYPES = 20  # event types that may carry counts; each costs a pass over the log
_MIN_VARIATION = 0.1  # a `value` that varies less within an item is the item's price


class _Distribution:
    """The values of a column, where each actor's values have a total weight of 1."""

    def __init__(self, values: Array, actor: IntArray, *, allows_single_actor: bool) -> None:
        _, self._actor, value_counts = np.unique(actor, return_inverse=True, return_counts=True)
        self._values = values
        self.actor_count = len(value_counts)
        self.levels, level_index = np.unique(values, return_inverse=True)
        self._weights = np.bincount(level_index, 1 / value_counts[self._actor], len(self.levels))
        if allows_single_actor:
            self._quorum = 1
        else:
            self._quorum = 2 if self.actor_count < 20 else 3
        self.has_quorum = self.actor_count >= self._quorum

    def get_supported_range(self) -> tuple[float, float]:
        """Return the lowest and the highest value that a quorum of actors has reached."""
        minima = np.full(self.actor_count, np.inf)
        maxima = np.full(self.actor_count, -np.inf)
        np.minimum.at(minima, self._actor, self._values)
        np.maximum.at(maxima, self._actor, self._values)
        return float(np.sort(minima)[self._quorum - 1]), float(np.sort(maxima)[-self._quorum])

    def is_supported(self, low: float, high: float) -> bool:
        """Return whether a quorum of actors has a value above `low` and at most `high`."""
        is_within = (self._values > low) & (self._values <= high)
        return len(np.unique(self._actor[is_within])) >= self._quorum

    def get_quantile(self, quantile: float) -> float:
        cumulative = np.cumsum(self._weights)
        return float(self.levels[np.searchsorted(cumulative, quantile * cumulative[-1])])

    def get_share(self, is_selected_level: BoolArray) -> float:
        return float(self._weights[is_selected_level].sum() / self.actor_count)


class _Events:
    """The events of a log. Columns and `is_selected` masks have one entry per combination."""

    def __init__(
        self, combinations: Sequence[Combination], combination_index: IntArray, actor: IntArray
    ) -> None:
        self._index = combination_index
        self._actor = actor
        self._allows_single_actor = int(np.count_nonzero(np.bincount(actor))) < 3
        types, *numbers = zip(*combinations, strict=True)
        indexer = ValueIndexer()
        self.type_index = indexer(types)
        self.type_names: list[str] = list(indexer.indices)
        self.kind = np.array([*map(get_event_kind, self.type_names)])[self.type_index]
        self.has_rating_type = self.type_index == indexer.indices.get("rating", -1)
        self.rating, self.quantity, self.value = np.array(numbers, dtype=np.float64)

    def select_events(self, is_selected: BoolArray) -> IntArray:
        return np.flatnonzero(is_selected[self._index])

    def get_distribution(self, column: Array, is_selected: BoolArray) -> _Distribution:
        events = self.select_events(is_selected)
        values = column[self._index[events]]
        actor = self._actor[events]
        return _Distribution(values, actor, allows_single_actor=self._allows_single_actor)

    def count_actors(self, is_selected: BoolArray) -> int:
        return int(np.count_nonzero(np.bincount(self._actor[self.select_events(is_selected)])))

    def select_common_types(self, is_selected: BoolArray) -> IntArray:
        """Return the indices of the _MAX_COUNT_TYPES types that have the most actors."""
        events = self.select_events(is_selected)
        pairs = np.unique(encode_pairs(self.type_index[self._index[events]], self._actor[events]))
        types, actor_counts = np.unique(pairs >> 32, return_counts=True)
        by_actor_count: IntArray = types[np.argsort(-actor_counts, kind="stable")]
        return by_actor_count[:_MAX_COUNT_TYPES]

    def measure_variation(self, column: Array, is_selected: BoolArray, item: IntArray) -> float:
        """Return the share of events whose value differs from the previous one of their item."""
        events = self.select_events(is_selected)
        events = events[np.argsort(item[events], kind="stable")]
        is_changed = np.diff(column[self._index[events]])[np.diff(item[events]) == 0] != 0
        return float(is_changed.mean()) if len(is_changed) else 1.0


def infer_interpretation(
    combinations: Sequence[Combination],
    combination_index: IntArray,
    actor: IntArray,
    item: IntArray,
) -> Interpretation:
    """Infer how to interpret a log whose events have the distinct `combinations`.

    `combination_index`, `actor` and `item` are indices, with one entry per event.
    """
    if not len(combination_index):
        return Interpretation()
    events = _Events(combinations, combination_index, actor)
    interpretation = _infer_ratings(events)
    has_counts_as_ratings = interpretation.rating_kind == "counts"
    return replace(
        interpretation,
        median_counts=_infer_median_counts(events, item, has_counts_as_ratings),
        void_kinds=_infer_void_kinds(events),
    )


def infer_from_histories(histories: Sequence[Sequence[Feedback]]) -> Interpretation:
    """Infer how to interpret `histories`, which has one history per actor."""
    return infer_interpretation(*index_histories(histories))


def index_histories(
    histories: Sequence[Sequence[Feedback]],
) -> tuple[list[Combination], IntArray, IntArray, IntArray]:
    """Return the combinations in `histories`, and each event's combination, row and item index."""
    events = list(chain.from_iterable(histories))
    indexer = ValueIndexer()
    combination_index = indexer(
        (type_name, rating, quantity, value)
        for _, type_name, rating, quantity, _, _, value in events
    )
    actor = np.repeat(np.arange(len(histories)), np.fromiter(map(len, histories), np.int64))
    item = ValueIndexer()(event[ITEM_ID_INDEX] for event in events)
    return list(indexer.indices), combination_index, actor, item


def _infer_ratings(events: _Events) -> Interpretation:
    is_rated = ~np.isnan(events.rating) & ((events.rating != 0) | events.has_rating_type)
    ratings = events.get_distribution(events.rating, is_rated)
    positives = events.get_distribution(events.rating, events.rating > 0)
    if not positives.has_quorum:
        is_zero_only = ratings.actor_count >= _MIN_ACTOR_COUNT and not ratings.levels.any()
        is_placeholder = is_zero_only and not events.count_actors(~is_rated)
        return Interpretation(unrated_code=0.0 if is_placeholder else None)
    top = min(positives.get_quantile(1 - _OUTLIER_SHARE), positives.get_supported_range()[1])
    bottom = max(ratings.get_quantile(_MIN_NEGATIVE_SHARE), ratings.get_supported_range()[0])
    if bottom < 0 and _is_signed(events, bottom, top):
        scale = max(top, -bottom)
        interpretation = Interpretation("signed", scale, -scale, scale)
    else:
        scale = _select_scale(top, events, ratings)
        if _are_counts(positives, top, scale):
            return Interpretation("counts")
        code = _find_unrated_code(ratings, scale)
        interpretation = Interpretation("unsigned", scale, 0.0, scale, code)
    is_valid = is_rated & (np.abs(events.rating) <= 2 * scale)
    is_valid &= events.rating != interpretation.unrated_code
    return _narrow_range(interpretation, events.get_distribution(events.rating, is_valid))


def _is_signed(events: _Events, bottom: float, top: float) -> bool:
    """Return whether the ratings from `bottom` to `top` are on a signed scale.

    A single negative level far from `-top`, such as -1 on a scale of 1 to 10, is an unrated code.
    """
    if top / 4 <= -bottom <= 2 * top:
        return True
    negatives = events.get_distribution(events.rating, events.rating < 0)
    lowest, highest = negatives.get_supported_range() if negatives.has_quorum else (0, 0)
    return lowest < highest


def _select_scale(top: float, events: _Events, ratings: _Distribution) -> float:
    """Return the smallest nominal scale that contains `top`.

    Ratings of 1 are binary if there are many, or there are also zeros; an isolated 1 is one star.
    """
    if top <= 1:
        positive_count = len(events.select_events(events.rating > 0))
        other_count = len(events.select_events(~(events.rating > 0)))
        if ratings.get_supported_range()[0] < 1 or positive_count >= min(20, other_count):
            return 1.0
    return next((scale for scale in _RATING_SCALES if top <= scale), top)


def _are_counts(positives: _Distribution, top: float, scale: float) -> bool:
    if top > _RATING_SCALES[-1]:
        return True
    if top <= 1 or positives.actor_count < _MIN_ACTOR_COUNT:
        return False
    levels = positives.levels
    upper_half_share = positives.get_share(levels >= scale / 2)
    if positives.is_supported(scale, 2 * scale):  # a tail past the scale, and no code such as 99
        return upper_half_share < _MIN_UPPER_HALF_SHARE_WITH_TAIL
    # Up to 5 they may be low star ratings, unless most are 1.
    is_ambiguous = scale == 5 and positives.get_share(levels == 1) <= 0.5
    return upper_half_share < _MIN_UPPER_HALF_SHARE and not is_ambiguous


def _find_unrated_code(ratings: _Distribution, scale: float) -> float | None:
    """Return 0 or -1 if it is far more frequent than the lowest `ratings` on `scale`."""
    levels = ratings.levels
    minimum, _ = ratings.get_supported_range()
    if scale == 1 or np.count_nonzero((levels > 0) & (levels <= scale)) < 3:
        return None  # binary ratings, possibly written as 0 and 5
    lowest_share = ratings.get_share((levels > 0) & (levels <= scale / 5))
    threshold = max(2 * lowest_share, _OUTLIER_SHARE)
    codes = (code for code in (0.0, -1.0) if code >= minimum)
    return next((code for code in codes if ratings.get_share(levels == code) > threshold), None)


def _narrow_range(interpretation: Interpretation, ratings: _Distribution) -> Interpretation:
    if ratings.actor_count < _MIN_ACTOR_COUNT:
        return interpretation
    nominal_range = interpretation.minimum_rating, interpretation.maximum_rating
    minimum, maximum = np.clip(ratings.get_supported_range(), *nominal_range).tolist()
    return replace(interpretation, minimum_rating=minimum, maximum_rating=maximum)


def _infer_median_counts(
    events: _Events, item: IntArray, has_counts_as_ratings: bool
) -> dict[str, float]:
    """Return the median count of each event type that has counts, since each has its own unit.

    On a cart addition or a purchase, `value` is an amount of money.
    """
    counts = np.where(np.isin(events.kind, ("view", "like")), events.value, np.nan)
    if has_counts_as_ratings:
        counts = np.where(np.isnan(events.rating), counts, events.rating)
    medians = {}
    is_positive_kind = np.isin(events.kind, [*DEFAULT_TYPE_WEIGHTS])
    for type_index in events.select_common_types((counts > 0) & is_positive_kind):
        has_count = (events.type_index == type_index) & ~np.isnan(counts)
        positives = events.get_distribution(counts, has_count & (counts > 0))
        if not positives.has_quorum:
            continue
        distribution = events.get_distribution(counts, has_count)
        if (
            distribution.get_share(distribution.levels != 0) >= _MIN_COUNT_SHARE
            and events.measure_variation(counts, has_count, item) >= _MIN_VARIATION
        ):
            medians[events.type_names[type_index]] = positives.get_quantile(0.5)
    return medians


def _infer_void_kinds(events: _Events) -> list[str]:
    """Return the kinds in which quantity=0 marks a line such as a coupon, and is no placeholder."""
    is_zero = events.quantity == 0
    is_purchase = events.kind == "purchase"
    is_view = events.kind == "view"
    buyer_count = events.count_actors(is_purchase & ~is_zero)
    if events.count_actors(is_purchase & is_zero) > 2 * max(buyer_count, 1):
        return []
    # Without a type or an order id, such a line is stored as a view.
    zero_view_count = len(events.select_events(is_view & is_zero))
    purchase_count = len(events.select_events(is_purchase & (events.quantity > 0)))
    is_order_log = 0 < 2 * zero_view_count < purchase_count and (
        2 * events.count_actors(is_view & ~is_zero) < events.count_actors(is_view & is_zero)
    )
    return ["purchase", "view"] if is_order_log else ["purchase"]


def describe_feedback(interpretation: Interpretation, events: InterpretedEvents) -> str:
    """Return one line that summarises `interpretation` and the positive share of `events`."""
    parts = [_describe_ratings(interpretation, has_ratings=not np.isnan(events.rating).all())]
    if interpretation.median_counts and interpretation.rating_kind != "counts":
        types = ", ".join(interpretation.median_counts)
        parts.append(
            f"On {types} events, value is confidence: above 0 is positive, below negative."
        )
    return " ".join([*parts, f"{np.mean(events.strength == POSITIVE):.1%} of events are positive."])


def _describe_ratings(interpretation: Interpretation, *, has_ratings: bool) -> str:
    scale = interpretation.rating_scale
    code = interpretation.unrated_code
    if interpretation.rating_kind == "counts":
        return "Ratings are read as counts: each is positive, and a higher one is more confidence."
    if interpretation.rating_kind == "signed":
        return f"Ratings are read as signed, from {-scale:g} to {scale:g}: above 0 is positive."
    if not has_ratings:
        return "There are no ratings."
    unrated = "" if code is None else f", and {code:g} means unrated"
    return f"Ratings are read as out of {scale:g}: {scale / 2:g} or more is positive{unrated}."
