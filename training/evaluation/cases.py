"""Evaluation cases: the histories and targets that are built from held-out events."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from domain.arrays import (
    IntArray,
    compute_offsets,
    concatenate_ranges,
    encode_pairs,
    get_first_occurrence_mask,
)
from domain.dataset import Dataset
from domain.histories import EVENT_COLUMNS, UNKNOWN_USER, Histories
from domain.influence import find_session_actors
from domain.ties import number_tie_groups, shuffle_ties
from engine.pipeline import SeenPolicy
from training.fit.errors import InvalidTrainingRequestError

_MAX_PREFIX_LENGTH = 1000  # the number of events that POST /session/next accepts
_SAMPLED_NEGATIVE_COUNT = 99


@dataclass(frozen=True)
class Cases:
    """Histories and the items that should follow them, in the indices of the training data."""

    histories: Histories
    targets: Histories
    negatives: Histories | None = None  # for `rank`: the items that each target must outrank
    seen: SeenPolicy = "auto"  # the list option under which the cases are scored
    actors: IntArray | None = None  # [cases] where one actor may have several cases
    has_only_new_targets: bool = False  # items that are in the history were dropped from `targets`

    def __len__(self) -> int:
        return len(self.histories)

    def select_rows(self, rows: IntArray) -> Cases:
        return replace(
            self,
            histories=self.histories.select_rows(rows),
            targets=self.targets.select_rows(rows),
            negatives=None if self.negatives is None else self.negatives.select_rows(rows),
            actors=None if self.actors is None else self.actors[rows],
        )

    def get_actors(self) -> IntArray:
        return np.arange(len(self)) if self.actors is None else self.actors

    def merge_candidates(self) -> Histories | None:
        """Return each case's targets and negatives as one row, or None without negatives."""
        if self.negatives is None:
            return None
        order = np.argsort(np.append(self.targets.row, self.negatives.row))
        items = np.append(self.targets.item, self.negatives.item)[order]
        return Histories.from_items(self.targets.offsets + self.negatives.offsets, items)

    def drop_histories(self) -> Cases:
        """Return the cases with each user known only by their attributes."""
        users = np.full(len(self), UNKNOWN_USER)
        return replace(self, histories=replace(self.histories.select_latest(0), user=users))


class CaseOptions(NamedTuple):
    """The arguments of `tasks.build_cases`, as a task's case builder receives them."""

    item_index: dict[str, int]
    rng: np.random.Generator
    fold_in_new_users: bool
    negatives: Dataset | None
    max_session_length: int
    seen: SeenPolicy


def build_recommend_cases(train: Dataset, test: Dataset, options: CaseOptions) -> Cases:
    """Return a case for each user, whose targets are their positives in `test`."""
    cases = _split_user_timelines(train, test, options)
    if options.seen == "exclude":
        cases = _select_new_positives(cases)
    else:
        cases = replace(cases, targets=cases.targets.select_positives().deduplicate_items())
    return cases.select_rows(_find_scorable_rows(cases, test, options))


def build_rank_cases(train: Dataset, test: Dataset, options: CaseOptions) -> Cases:
    """Return a case for each user, with negatives. These are unseen, so the targets are too."""
    cases = _select_new_positives(_split_user_timelines(train, test, options))
    rows = _find_scorable_rows(cases, test, options)
    cases = cases.select_rows(rows)
    if options.negatives is None:
        return replace(cases, negatives=_sample_negatives(cases, train.item_count, options.rng))
    users = _find_user_indices(options.negatives, test.user_keys[rows])
    if missing_count := np.count_nonzero(users == UNKNOWN_USER):
        raise InvalidTrainingRequestError(
            f"the negatives file has no item for {missing_count:,} of the test users"
        )
    negatives = _reindex_items(
        options.negatives.group_by_user(), options.negatives, options.item_index
    )
    negatives = negatives.select_rows(users).deduplicate_items()
    return replace(cases, negatives=_subtract_items(negatives, cases.targets))


def build_rating_cases(train: Dataset, test: Dataset, options: CaseOptions) -> Cases:
    """Return a case for each user, whose targets are their ratings in `test`."""
    cases = _split_user_timelines(train, test, options)
    cases = replace(cases, targets=cases.targets.select_events(~np.isnan(cases.targets.rating)))
    return cases.select_rows(_find_scorable_rows(cases, test, options))


def build_session_cases(_train: Dataset, test: Dataset, options: CaseOptions) -> Cases:
    """Return a case for every prefix of every session. Its target is the next positive event."""
    test = linearize_ties(test)
    sessions = _reindex_items(test.group_by_session(), test, options.item_index)
    sessions = sessions.select_latest(options.max_session_length)
    events = sessions.find_noninitial_events()
    events = events[sessions.strength[events] > 0]
    return Cases(
        histories=sessions.select_prefixes(events, _MAX_PREFIX_LENGTH),
        targets=sessions.select_spans(sessions.row[events], events, events + 1),
        seen=options.seen,
        actors=find_session_actors(test)[sessions.row[events]],
    )


def build_point_in_time_cases(train: Dataset, test: Dataset, count: int) -> Cases:
    """Return each user at up to `count` points in their `test` events, as the service sees them
    between two training runs. The targets are all their later positives, repeats included.
    """
    item_index = _index_item_ids([*train.item_ids, *test.item_ids])
    timelines, test_starts = _build_timelines(train, test, item_index)
    boundaries = _find_tie_boundaries(test, timelines, test_starts)
    min_history_lengths = -(-timelines.lengths // (count + 1))  # for users whom `train` lacks
    first_cuts = test_starts + (timelines.user == UNKNOWN_USER) * min_history_lengths
    steps = (timelines.offsets[1:] - first_cuts)[:, None] * np.arange(count) // count
    rows = np.repeat(np.arange(len(timelines)), count)
    # An order's lines arrive together, so no history ends among them.
    cuts = boundaries[np.searchsorted(boundaries, (first_cuts[:, None] + steps).ravel())]
    is_distinct = get_first_occurrence_mask(rows, cuts)
    cases = _cut_timelines(timelines, rows[is_distinct], cuts[is_distinct])
    positives = cases.targets.select_positives()
    positives = replace(positives, strength=positives.compute_max_strengths())
    return replace(cases, targets=_select_first_occurrences(positives))


def linearize_ties(data: Dataset) -> Dataset:
    """Return `data` with tied events in random order, for cases that cut a session anywhere.

    An item that a tie holds twice is kept once, or its first line would predict its second.
    """
    data = shuffle_ties(data)
    keys = number_tie_groups(data), data.item, np.sign(data.strength)
    is_last = get_first_occurrence_mask(*(column[::-1] for column in keys))[::-1]
    return data.select_events(is_last)


def build_item_index(
    train: Dataset, test: Dataset, negatives: Dataset | None = None, catalogue: Iterable[str] = ()
) -> dict[str, int]:
    """Index the items of `train`, then those of `catalogue`, then all others in order of id."""
    other_ids = sorted([*test.item_ids, *(negatives.item_ids if negatives else ())])
    return _index_item_ids([*train.item_ids, *catalogue, *other_ids])


def _index_item_ids(item_ids: list[str]) -> dict[str, int]:
    return {item_id: index for index, item_id in enumerate(dict.fromkeys(item_ids))}


def _reindex_items(histories: Histories, data: Dataset, item_index: dict[str, int]) -> Histories:
    """Convert `histories` from the item indices of `data` to those of `item_index`."""
    items = np.array([item_index[item_id] for item_id in data.item_ids], dtype=np.int64)
    return replace(histories, item=items[histories.item])


def _find_user_indices(data: Dataset, user_keys: IntArray) -> IntArray:
    index_by_key = {key: index for index, key in enumerate(data.user_keys.tolist())}
    return np.array([index_by_key.get(key, UNKNOWN_USER) for key in user_keys.tolist()], np.int64)


def _split_user_timelines(train: Dataset, test: Dataset, options: CaseOptions) -> Cases:
    """Return a case for each user of `test`, with all the events after the cut as targets."""
    timelines, cuts = _build_timelines(train, test, options.item_index)
    if options.fold_in_new_users:
        midpoints = _find_midpoints(timelines, _find_tie_boundaries(test, timelines, cuts))
        cuts = np.where(timelines.user == UNKNOWN_USER, midpoints, cuts)
    return replace(_cut_timelines(timelines, np.arange(len(cuts)), cuts), seen=options.seen)


def _find_scorable_rows(cases: Cases, test: Dataset, options: CaseOptions) -> IntArray:
    """Return the rows with targets. A guest's only order has no history to score it by."""
    is_guest_without_history = (test.user_keys < 0) & (cases.histories.lengths == 0)
    is_unscorable = is_guest_without_history & options.fold_in_new_users
    return np.flatnonzero((cases.targets.lengths > 0) & ~is_unscorable)


def _build_timelines(
    train: Dataset, test: Dataset, item_index: dict[str, int]
) -> tuple[Histories, IntArray]:
    """Return all the events of each user of `test`, and the index of their first test event."""
    users = _find_user_indices(train, test.user_keys)
    is_known = users != UNKNOWN_USER
    train_histories = train.group_by_user()
    starts = train_histories.offsets[users] * is_known
    stops = train_histories.offsets[users + 1] * is_known
    earlier = train_histories.select_spans(users, starts, stops)
    later = _reindex_items(test.group_by_user(), test, item_index)
    order = np.argsort(np.append(earlier.row, later.row), kind="stable")
    columns = {
        name: np.append(getattr(earlier, name), getattr(later, name))[order]
        for name in EVENT_COLUMNS
    }
    offsets = earlier.offsets + later.offsets
    timelines = Histories(offsets, **columns, user=users, user_attributes=later.user_attributes)
    return timelines, offsets[:-1] + earlier.lengths


def _find_tie_boundaries(test: Dataset, timelines: Histories, test_starts: IntArray) -> IntArray:
    """Return the ascending event indices at which a cut separates no tied events of `test`."""
    stops = timelines.offsets[1:]
    groups = number_tie_groups(test)[np.argsort(test.user, kind="stable")]
    is_group_start = np.diff(groups, prepend=-1) != 0
    return np.union1d(concatenate_ranges(test_starts, stops)[is_group_start], stops)


def _find_midpoints(timelines: Histories, boundaries: IntArray) -> IntArray:
    """Return the inner boundary nearest to each timeline's middle, or its start if it has none."""
    starts = timelines.offsets[:-1]
    stops = timelines.offsets[1:]
    nearest = np.searchsorted((boundaries[:-1] + boundaries[1:]) / 2, (starts + stops) // 2)
    first = np.searchsorted(boundaries, starts, "right")
    last = np.searchsorted(boundaries, stops) - 1
    midpoints: IntArray = boundaries[np.minimum(np.maximum(nearest, first), last)]
    return midpoints


def _cut_timelines(timelines: Histories, rows: IntArray, cuts: IntArray) -> Cases:
    return Cases(
        histories=timelines.select_spans(rows, timelines.offsets[rows], cuts),
        targets=timelines.select_spans(rows, cuts, timelines.offsets[rows + 1]),
    )


def _select_new_positives(cases: Cases) -> Cases:
    """Reduce the targets of `cases` to the distinct positives that the user had not seen."""
    seen = cases.histories.select_events(cases.histories.strength != 0)
    positives = _subtract_items(cases.targets.select_positives(), seen)
    return replace(cases, targets=_select_first_occurrences(positives), has_only_new_targets=True)


def _select_first_occurrences(histories: Histories) -> Histories:
    return histories.select_events(get_first_occurrence_mask(histories.row, histories.item))


def _subtract_items(histories: Histories, excluded: Histories) -> Histories:
    """Return `histories` without the items in the same row of `excluded`."""
    pairs = encode_pairs(histories.row, histories.item)
    return histories.select_events(~np.isin(pairs, encode_pairs(excluded.row, excluded.item)))


def _sample_negatives(cases: Cases, item_count: int, rng: np.random.Generator) -> Histories:
    """Sample items outside each case's history and targets. A small catalogue may give fewer."""
    sample_counts = np.full(len(cases), 4 * _SAMPLED_NEGATIVE_COUNT)
    items = rng.integers(item_count, size=sample_counts.sum())
    negatives = Histories.from_items(compute_offsets(sample_counts), items).deduplicate_items()
    negatives = _subtract_items(_subtract_items(negatives, cases.histories), cases.targets)
    return negatives.select_latest(_SAMPLED_NEGATIVE_COUNT)
