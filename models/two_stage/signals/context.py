"""The inputs of every signal: the profile of the log, and a batch of weighted histories."""

import numpy as np

from domain.arrays import Array
from domain.dataset import Dataset
from domain.histories import NO_TIME, Histories
from domain.repeat_stats import MIN_REPEAT_RATE, RepeatStats
from domain.ties import find_tie_ends, truncate_histories
from domain.timestamps import MICROSECONDS_PER_DAY
from models.base.scorer import Config
from models.ops.kernels import Ragged

_MAX_SESSION_LENGTH = 100
_MAX_USER_HISTORY_LENGTH = 1000
_MAX_TIME_SINCE_TRAINING = 30 * MICROSECONDS_PER_DAY
_MAX_AGE_DAYS = 3650
_MAX_TYPE_COUNT = 4
_MIN_EVENT_COUNT = 20  # Of an event type, of ratings or of negative feedback, to get features.
_MEAN_POSITIVE_RATING = 0.75  # As a fraction of the rating scale.


class DataProfile(Config, frozen=True):
    """The properties of a log that determine which signals and features apply to it."""

    is_session_based: bool = False  # Each history is a session, not a user's events.
    has_order: bool = False
    has_timestamps: bool = False
    has_repeats: bool = False  # It has timestamps, and users repeat items.
    type_count: int = 1
    rating_scale: float | None = None  # None if there are no ratings.
    has_negative_feedback: bool = False

    @classmethod
    def from_dataset(cls, data: Dataset, *, is_session_based: bool) -> DataProfile:
        timestamps = data.time[data.time != NO_TIME]
        # A session query may consist of item ids alone, so no feature may need its timestamps.
        has_timestamps = (
            not is_session_based
            and 2 * len(timestamps) > len(data)
            and timestamps[-1] > timestamps[0]
        )
        has_repeats = (
            has_timestamps and RepeatStats.from_dataset(data).repeat_rate >= MIN_REPEAT_RATE / 2
        )
        counts_by_type = np.bincount(data.type[data.strength > 0])[:_MAX_TYPE_COUNT]
        rating_count = (~np.isnan(data.rating)).sum()
        return cls(
            is_session_based=is_session_based,
            has_order=is_session_based or data.has_order,
            has_timestamps=has_timestamps,
            has_repeats=has_repeats,
            type_count=(counts_by_type >= _MIN_EVENT_COUNT).sum() or 1,
            rating_scale=data.rating_scale if rating_count >= _MIN_EVENT_COUNT else None,
            has_negative_feedback=(data.strength < 0).sum() >= _MIN_EVENT_COUNT,
        )

    @property
    def weighting_names(self) -> list[str]:
        """The name of each row of weights in `HistoryContext.weighted_items`."""
        names = ["distinct"]
        if self.is_session_based:
            names = ["recency", "distinct", "last_event"]
        elif self.has_order:
            names = ["sqrt_recency", "distinct", "recency"]
        if self.has_timestamps:
            names.append("time_decay")
        names += [f"type_{event_type}" for event_type in range(1, self.type_count)]
        if self.rating_scale:
            names.append("rating")
        if self.has_negative_feedback:
            names.append("negative")
        return names


class HistoryContext:
    """The state of one batch that candidate sources and signals share.

    `histories` contain positive and negative feedback. `log_time` is the log time at training.
    """

    def __init__(self, histories: Histories, profile: DataProfile, log_time: int) -> None:
        self.histories = histories
        self.profile = profile
        self.log_time = log_time
        max_length = _MAX_SESSION_LENGTH if profile.is_session_based else _MAX_USER_HISTORY_LENGTH
        self.events = truncate_histories(histories, max_length)
        self.is_positive = self.events.strength > 0
        self.is_last_positive = self.is_positive & self.events.get_last_occurrence_mask()
        if profile.has_timestamps:
            self.age_days = self._compute_age_days()
        else:
            self.age_days = np.zeros(len(self.events.item))
        self.weighted_items = self.build_weighted_items(self._compute_weights())
        offsets, items, weights = self.weighted_items
        self.retrieval_query: Ragged = offsets, items, weights[0]
        # By signal name, so that a signal and its candidate source encode the batch only once.
        self.encodings: dict[str, Array] = {}

    def build_weighted_items(self, weights: list[Array]) -> Ragged:
        """Return the histories as a ragged matrix, with one row of values for each of `weights`."""
        return self.events.offsets, self.events.item, np.array(weights, dtype=np.float32)

    def _compute_weights(self) -> list[Array]:
        """Return event weights in the order of `weighting_names`. Retrieval uses the first."""
        profile = self.profile
        events = self.events
        positive, distinct = self._compute_type_weights()
        # A position orders events within one session, so a user's history is ordered by time only.
        tie_ends = events.time_group_ends if profile.has_timestamps else find_tie_ends(events)
        age = events.offsets[1:][events.row] - tie_ends
        weights: list[Array] = [distinct]
        if profile.is_session_based:
            weights = [positive / (1 + age), distinct, positive * (age == 0)]
        elif profile.has_order:
            if profile.has_repeats:
                sqrt_recency = positive / np.sqrt(8 + age)
            else:
                sqrt_recency = distinct / np.sqrt(1 + age)
            weights = [sqrt_recency, distinct, positive / (1 + age)]
        if profile.has_timestamps:
            weights.append(distinct / (1 + self.age_days))
        for event_type in range(1, profile.type_count):
            weights.append(self.is_positive & (events.type == event_type))
        if profile.rating_scale:
            deviations = events.rating / profile.rating_scale - _MEAN_POSITIVE_RATING
            weights.append(self.is_positive * np.nan_to_num(deviations))
        if profile.has_negative_feedback:
            weights.append(~self.is_positive)
        return weights

    def _compute_type_weights(self) -> tuple[Array, Array]:
        """Return `is_positive` and `is_last_positive`, times strength over the history's mean."""
        events = self.events
        strengths = events.strength[self.is_positive]
        if (strengths == strengths[:1]).all():
            return self.is_positive, self.is_last_positive
        rows = events.row[self.is_positive]
        counts = np.bincount(rows, minlength=len(events))
        totals = np.bincount(rows, strengths, len(events))
        scale = (counts / totals.clip(min=1e-9))[events.row]
        positive = self.is_positive * events.strength * scale
        distinct = self.is_last_positive * events.compute_max_strengths() * scale
        return positive, distinct

    def _compute_age_days(self) -> Array:
        """Return each event's age at `log_time`, or at its history's last event if that is later.

        The time since `log_time` is capped, so that a model of an old export serves new events.
        """
        events = self.events
        last_times = np.full(len(events), NO_TIME)
        np.maximum.at(last_times, events.row, events.time)
        last_times = last_times[events.row]
        time_since_training = (last_times - self.log_time).clip(0, _MAX_TIME_SINCE_TRAINING)
        ages = np.where(
            events.time <= self.log_time,
            self.log_time - events.time + time_since_training,
            np.minimum(last_times - events.time, time_since_training),
        )
        # A history without any timestamp is a current session, so its events have age zero.
        age_days: Array = np.minimum(ages / MICROSECONDS_PER_DAY, _MAX_AGE_DAYS)
        age_days *= last_times != NO_TIME
        return age_days
