"""A ragged batch of event histories: the input of every scorer."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from domain.arrays import (
    Array,
    BoolArray,
    IntArray,
    compute_offsets,
    concatenate_ranges,
    encode_pairs,
    get_first_occurrence_mask,
    hash_integers,
)

UNKNOWN_USER = -1
NO_TIME = -(2**62)  # sorts before every valid timestamp
EVENT_COLUMNS = ("item", "strength", "confidence", "rating", "type", "time", "position")


def weight_positives(strength: Array, weights: Array) -> Array:
    """Replace each positive entry of `strength` with its entry in `weights`."""
    return np.where(strength > 0, weights, strength)


@dataclass(frozen=True)
class Histories:
    """B concatenated histories of users or sessions, each oldest first."""

    offsets: IntArray  # [B + 1]
    item: IntArray  # [events]
    strength: Array  # [events] above 0 for positive feedback, below 0 for negative, 0 for neutral
    confidence: Array  # [events] derived from the event's count; 1 if it has none
    rating: Array  # [events] NaN if the event has none
    type: IntArray  # [events] 0 for the most frequent type
    time: IntArray  # [events] microseconds, or NO_TIME
    position: Array  # [events] orders the events of one session and time; 0 if not given
    user: IntArray  # [B] the user's row at training time, or UNKNOWN_USER
    user_attributes: IntArray  # [B, T] encoded

    @classmethod
    def from_items(cls, offsets: IntArray, item: IntArray) -> Histories:
        """Build histories of unknown users, with one positive event for each entry of `item`."""
        row_count = len(offsets) - 1
        event_count = len(item)
        return cls(
            offsets=offsets,
            item=item,
            strength=np.ones(event_count),
            confidence=np.ones(event_count),
            rating=np.full(event_count, np.nan),
            type=np.zeros(event_count, np.int64),
            time=np.full(event_count, NO_TIME),
            position=np.zeros(event_count),
            user=np.full(row_count, UNKNOWN_USER),
            user_attributes=np.empty((row_count, 0), np.int64),
        )

    def __len__(self) -> int:
        return len(self.user)

    @cached_property
    def lengths(self) -> IntArray:
        return self.offsets[1:] - self.offsets[:-1]

    @cached_property
    def row(self) -> IntArray:
        """The index of each event's history."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def age(self) -> IntArray:
        """The number of later events in each event's history."""
        return self.offsets[1:][self.row] - np.arange(1, len(self.item) + 1)

    @cached_property
    def time_group_ends(self) -> IntArray:
        """For each event, the index past the last event with the same history and timestamp."""
        is_last = (self.age == 0) | (self.time == NO_TIME)
        is_last[:-1] |= self.time[:-1] != self.time[1:]
        ends: IntArray = np.flatnonzero(is_last)[np.cumsum(is_last) - is_last] + 1
        return ends

    def select_events(self, mask: BoolArray) -> Histories:
        """Return the same histories with only the events in `mask`."""
        if mask.all():
            return self
        return self._gather_events(compute_offsets(mask)[self.offsets], mask, slice(None))

    def select_spans(self, rows: IntArray, starts: IntArray, stops: IntArray) -> Histories:
        """Return a history for each of `rows`, with its events from `starts` to `stops`."""
        events = concatenate_ranges(starts, stops)
        return self._gather_events(compute_offsets(stops - starts), events, rows)

    def _gather_events(self, offsets: IntArray, events: Array, rows: IntArray | slice) -> Histories:
        columns = {name: getattr(self, name)[events] for name in EVENT_COLUMNS}
        return Histories(
            offsets, **columns, user=self.user[rows], user_attributes=self.user_attributes[rows]
        )

    def select_rows(self, rows: IntArray) -> Histories:
        return self.select_spans(rows, self.offsets[rows], self.offsets[rows + 1])

    def select_latest(self, count: int) -> Histories:
        """Return the last `count` events of each history."""
        return self.select_events(self.age < count)

    def select_prefixes(self, events: IntArray, max_length: int) -> Histories:
        """Return a history for each of `events`, with up to `max_length` events that precede it."""
        rows = self.row[events]
        return self.select_spans(rows, np.maximum(self.offsets[rows], events - max_length), events)

    def find_noninitial_events(self) -> IntArray:
        """Return the indices of the events that are not the first of their history."""
        return np.flatnonzero(np.arange(len(self.item)) > self.offsets[self.row])

    def get_last_occurrence_mask(self) -> BoolArray:
        """Return a mask of each item's last event in each history."""
        return get_first_occurrence_mask(encode_pairs(self.row, self.item)[::-1])[::-1]

    def contains_items(self, items: IntArray) -> BoolArray:
        """Return a mask of the `items` [B, C] that occur in their row's history. -1 never does."""
        pairs = encode_pairs(np.arange(len(self))[:, None], items)
        return np.isin(pairs, encode_pairs(self.row, self.item))

    def deduplicate_items(self) -> Histories:
        return self.select_events(self.get_last_occurrence_mask())

    def get_positive_mask(self) -> BoolArray:
        """Return a mask of the positive events whose item's last non-neutral event is positive.

        Negative feedback cancels the positive events of its item, until a later positive event
        shows that it was an exception, such as a wholesaler's return of one damaged crate.
        """
        is_positive: BoolArray = self.strength > 0
        if (self.strength < 0).any():
            _, pair = np.unique(encode_pairs(self.row, self.item), return_inverse=True)
            nonneutral_events = np.flatnonzero(self.strength)
            last_event = np.zeros(len(pair), np.int64)
            np.maximum.at(last_event, pair[nonneutral_events], nonneutral_events)
            is_positive &= is_positive[last_event[pair]]
        return is_positive

    def apply_type_weights(self, weights: Array) -> Histories:
        """Set each positive strength to its type's entry in `weights` times its confidence."""
        strength = weight_positives(self.strength, weights[self.type] * self.confidence)
        return replace(self, strength=strength)

    def compute_max_strengths(self) -> Array:
        """Return, for each event, the maximum strength of its item in its history."""
        _, pair = np.unique(encode_pairs(self.row, self.item), return_inverse=True)
        maxima = np.zeros_like(self.strength)
        np.maximum.at(maxima, pair, self.strength)
        return maxima[pair]

    def select_positives(self) -> Histories:
        return self.select_events(self.get_positive_mask())

    def select_ratings(self) -> Histories:
        """Return each history's last rating of each item."""
        return self.select_events(~np.isnan(self.rating)).deduplicate_items()

    def to_padded_matrix(self) -> tuple[IntArray, BoolArray]:
        """Return the items as a zero-padded matrix [B, max length], and a mask of valid entries."""
        is_valid = np.arange(self.lengths.max(initial=0)) < self.lengths[:, None]
        items = np.zeros(is_valid.shape, dtype=np.int64)
        items[is_valid] = self.item
        return items, is_valid

    def compute_fingerprints(self) -> IntArray:
        """Return a hash [B] of each history's set of items."""
        pairs = np.sort(encode_pairs(self.row, self.item))  # sorts within each history
        hashes = hash_integers(pairs & 0xFFFFFFFF)
        hashes[1:][pairs[1:] == pairs[:-1]] = 0
        cumulative_sums = compute_offsets(hashes)[self.offsets]
        return cumulative_sums[1:] - cumulative_sums[:-1]

    def find_changed_rows(self, trained_fingerprints: IntArray) -> IntArray:
        """Return the rows whose user is unknown, or does not match `trained_fingerprints`."""
        is_changed = self.compute_fingerprints() != trained_fingerprints[self.user]
        return np.flatnonzero((self.user == UNKNOWN_USER) | is_changed)
