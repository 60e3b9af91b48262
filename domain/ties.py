"""Tied events: those of one actor that have no order among themselves.

Events are tied if they have the same `position`, and share a timestamp or are lines of one order.
Events with neither a timestamp nor an order are never tied: their stored order is real.
"""

from dataclasses import replace

import numpy as np

from domain.arrays import BoolArray, IntArray, encode_pairs, hash_integers
from domain.dataset import Dataset
from domain.histories import EVENT_COLUMNS, NO_TIME, Histories

# The columns that move with an event. `time` stays, so that a data set remains oldest first.
_SHUFFLED_COLUMNS = {"event", "session", "basket", "order", *EVENT_COLUMNS} - {"time"}


def number_tie_groups(dataset: Dataset) -> IntArray:
    """Return a tie index for each event in `dataset`, ascending within each user's history."""
    by_user = np.argsort(dataset.user, kind="stable")
    user = dataset.user[by_user]
    time = dataset.time[by_user]
    position = dataset.position[by_user]
    order = dataset.order[by_user]
    strength = dataset.strength[by_user]
    is_same_time = (time[1:] == time[:-1]) & (time[1:] != NO_TIME)
    # A return has the order id of its purchase, but is later.
    is_same_order = (np.diff(order) == 0) & (order[1:] != 0) & (np.diff(strength < 0) == 0)
    is_first = np.ones(len(dataset), dtype=bool)
    is_first[1:] = ~(is_same_time | is_same_order) | (np.diff(user) != 0) | (np.diff(position) != 0)
    groups = np.empty_like(by_user)
    groups[by_user] = np.cumsum(is_first) - 1
    return groups


def shuffle_ties(dataset: Dataset) -> Dataset:
    """Shuffle the tied events of `dataset` deterministically, to hide their storage order.

    The events of one item keep their order, since a return must still follow its purchase.
    """
    groups = number_tie_groups(dataset)
    if groups.max(initial=-1) + 1 == len(dataset):
        return dataset
    source = np.empty_like(groups)
    source[np.argsort(groups, kind="stable")] = _argsort_shuffled(groups, dataset.item, groups)
    return replace(dataset, **{name: getattr(dataset, name)[source] for name in _SHUFFLED_COLUMNS})


def find_tie_ends(histories: Histories) -> IntArray:
    """Return, for each event, the index past the last event with the same time and position."""
    is_last: BoolArray = (histories.age == 0) | (histories.time == NO_TIME)
    is_last[:-1] |= (np.diff(histories.time) != 0) | (np.diff(histories.position) != 0)
    ends: IntArray = np.flatnonzero(is_last)[np.cumsum(is_last) - is_last] + 1
    return ends


def truncate_histories(histories: Histories, max_length: int) -> Histories:
    """Keep the last `max_length` events of `histories`. A hash of the items breaks ties."""
    if histories.lengths.max(initial=0) <= max_length:
        return histories
    mask = np.empty(len(histories.item), dtype=bool)
    order = _argsort_shuffled(find_tie_ends(histories), histories.item, 0)
    mask[order] = histories.age < max_length
    return histories.select_events(mask)


def _argsort_shuffled(groups: IntArray, items: IntArray, salts: IntArray | int) -> IntArray:
    """Return the indices that sort by `groups`, and then by a hash of `items` and `salts`."""
    return np.lexsort((hash_integers(encode_pairs(items, np.asarray(salts))), groups))
