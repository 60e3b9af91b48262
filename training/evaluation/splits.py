"""Splits of a data set into training and held-out events."""

import numpy as np

from domain.arrays import BoolArray
from domain.dataset import Dataset
from domain.histories import NO_TIME
from domain.influence import compute_influence_weights, get_influence_mask
from domain.ties import number_tie_groups

# A user's events count for at most 1/20 of the holdout, or 5 median users if that is more.
_MIN_HOLDOUT_USER_COUNT = 20
_MAX_USER_WEIGHT_IN_MEDIANS = 5


def split_events(
    data: Dataset, share: float, rng: np.random.Generator, by_time: bool
) -> tuple[Dataset, Dataset]:
    """Hold out the newest `share` of events if `by_time`, and otherwise a random `share`."""
    is_held_out = _get_newest_mask(data, share)
    if not (by_time and is_held_out.any()):  # the timestamps may be missing or all equal
        is_held_out = rng.random(len(data)) < share
        is_held_out &= np.isin(data.user, data.user[~is_held_out])  # each user keeps a history
    return data.select_events(~is_held_out), data.select_events(is_held_out)


def split_sessions(
    data: Dataset, share: float, rng: np.random.Generator, by_time: bool
) -> tuple[Dataset, Dataset]:
    """Hold out the newest sessions if `by_time`, and otherwise random ones. Events over their
    actor's limits neither count towards `share` nor are held out.
    """
    is_counted = get_influence_mask(data)
    if not by_time:
        is_held_out = (rng.random(data.session.max() + 1) < share)[data.session]
        return data.select_events(~is_held_out), data.select_events(is_held_out & is_counted)
    sessions = np.unique(data.session[is_counted])
    is_held_out = data.session > np.append(-1, sessions)[round(len(sessions) * (1 - share))]
    # No training event may be later than the start of the first held-out session.
    cut_time = data.time[is_held_out].min(initial=data.time[-1])
    train = data.select_events(~is_held_out & (data.time <= cut_time))
    return train, data.select_events(is_held_out & is_counted)


def _get_newest_mask(data: Dataset, share: float) -> BoolArray:
    """Return a mask of the newest `share` of events, weighted so that no crawler can fill it."""
    weights = compute_influence_weights(data.user, data.item)
    user_weights = np.bincount(data.user, weights)
    max_user_weight = max(
        len(data) * share / _MIN_HOLDOUT_USER_COUNT,
        _MAX_USER_WEIGHT_IN_MEDIANS * np.median(user_weights),
    )
    cumulative = (weights * np.minimum(max_user_weight / user_weights[data.user], 1)).cumsum() - 1
    cut_index = cumulative.searchsorted(cumulative[-1] * (1 - share), "right") - 1
    cut_time = data.time[max(cut_index, 0)]
    # An order whose lines span the cut is held out whole.
    groups = number_tie_groups(data)
    is_newest: BoolArray = np.isin(groups, groups[data.time > cut_time]) & (cut_time != NO_TIME)
    return is_newest
