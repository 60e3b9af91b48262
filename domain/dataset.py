"""An event log as columns of integer indices: the training input of every model."""

from dataclasses import dataclass, field, replace

import numpy as np

from domain.arrays import Array, BoolArray, IntArray, compute_offsets, get_first_occurrence_mask
from domain.attribute_encoder import AttributeEncoder
from domain.feedback import Interpretation
from domain.histories import EVENT_COLUMNS, UNKNOWN_USER, Histories, weight_positives


@dataclass(frozen=True)
class Dataset:
    """Columns with one entry per event, oldest first. An anonymous session has its own user row."""

    event: IntArray  # the event's id in the log
    user: IntArray
    session: IntArray
    basket: IntArray  # the index of the event's order, or else of its session
    order: IntArray  # the index of the event's order_id, or 0 if it has none
    item: IntArray
    type: IntArray  # an index into `type_names`
    time: IntArray  # microseconds, or NO_TIME
    position: Array  # orders the events of one session and time; 0 if not given
    strength: Array  # above 0 for positive feedback, below 0 for negative
    confidence: Array  # derived from the event's count; 1 if it has none
    rating: Array  # NaN if the event has none
    user_keys: IntArray  # [users] ascending database keys; negative for an anonymous session
    item_ids: list[str]  # [items] product ids: the variants of a group share one
    type_names: list[str]  # of positive events, most frequent first; other types map to index 0
    user_attributes: IntArray  # [users, T] encoded
    item_attributes: IntArray  # [items, T] encoded
    user_attribute_encoder: AttributeEncoder
    item_attribute_encoder: AttributeEncoder
    interpretation: Interpretation  # the source of `strength`, `confidence` and `rating`
    has_order: bool  # whether timestamps or session ids define a sequence
    product_by_item: dict[str, str] = field(default_factory=dict)  # for items in a group
    type_weights: Array | None = None  # one per type name; set by `apply_type_weights`

    def __len__(self) -> int:
        return len(self.item)

    @property
    def user_count(self) -> int:
        return len(self.user_keys)

    @property
    def item_count(self) -> int:
        return len(self.item_ids)

    @property
    def rating_scale(self) -> float:
        return self.interpretation.rating_scale

    def group_by_user(self) -> Histories:
        return self._group_events(self.user, np.arange(self.user_count), self.user_attributes)

    def group_by_session(self) -> Histories:
        session_count = self.session.max(initial=-1) + 1
        users = np.full(session_count, UNKNOWN_USER)
        return self._group_events(self.session, users, np.empty((session_count, 0), np.int64))

    def select_events(self, mask: BoolArray) -> Dataset:
        """Return the events in `mask`, reindexed, so that nothing leaks from the others."""
        users, user = np.unique(self.user[mask], return_inverse=True)
        items, item = np.unique(self.item[mask], return_inverse=True)
        return replace(
            self,
            event=self.event[mask],
            user=user,
            session=np.unique(self.session[mask], return_inverse=True)[1],
            basket=self.basket[mask],
            order=self.order[mask],
            item=item,
            type=self.type[mask],
            time=self.time[mask],
            position=self.position[mask],
            strength=self.strength[mask],
            confidence=self.confidence[mask],
            rating=self.rating[mask],
            user_attributes=self.user_attributes[users],
            item_attributes=self.item_attributes[items],
            user_keys=self.user_keys[users],
            item_ids=[self.item_ids[index] for index in items],
        )

    def apply_type_weights(self, weights: Array) -> Dataset:
        """Set each positive strength to its type's entry in `weights` times its confidence.

        A weight of 0 makes the event neutral.
        """
        strength = weight_positives(self.strength, weights[self.type] * self.confidence)
        return replace(self, strength=strength, type_weights=weights)

    def select_ratings(self) -> Dataset:
        """Return each user's last rating of each item."""
        is_rated = ~np.isnan(self.rating)
        is_last = get_first_occurrence_mask(self.user[::-1], self.item[::-1], is_rated[::-1])[::-1]
        return self.select_events(is_rated & is_last)

    def _group_events(
        self, group: IntArray, users: IntArray, user_attributes: IntArray
    ) -> Histories:
        order = np.argsort(group, kind="stable")
        offsets = compute_offsets(np.bincount(group, minlength=len(users)))
        columns = {name: getattr(self, name)[order] for name in EVENT_COLUMNS}
        return Histories(offsets, **columns, user=users, user_attributes=user_attributes)
