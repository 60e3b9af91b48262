"""A trained scorer with its popularity fallback, operating on item indices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch

from domain.arrays import Array, BoolArray, IntArray, iterate_batches
from domain.attribute_encoder import AttributeEncoder
from domain.feedback import Interpretation
from domain.histories import UNKNOWN_USER, Histories
from domain.items import Item, select_representatives
from models.base.rating_predictor import DEFER, RatingPredictor, Ratings
from models.base.scorer import Scorer, pad_columns
from models.bought_together import BoughtTogether
from models.ops.topk import ExcludedPairs, Exclusions, TopK

SeenPolicy = Literal["auto", "exclude", "include"]
SimilarityMode = Literal["alike", "together"]

NO_ITEMS: IntArray = np.empty(0, np.int64)


class _BatchLimit(NamedTuple):
    score_count: int
    row_count: int


_CPU_BATCH_LIMIT = _BatchLimit(score_count=2**22, row_count=128)  # fits in the processor's cache
_GPU_BATCH_LIMIT = _BatchLimit(score_count=2**28, row_count=1024)  # saturates the device


class RankedLists(NamedTuple):
    items: IntArray  # [B, k] in descending order of score, padded with -1
    scores: Array  # [B, k]
    is_personalised: BoolArray  # [B] false where the popularity model scored the row


@dataclass(eq=False)
class Pipeline:
    """Its items are products. An index of `len(item_ids)` or more denotes an unknown item."""

    scorer: Scorer
    popularity_model: Scorer
    item_ids: list[str]
    user_keys: IntArray  # ascending
    is_repeatable: BoolArray  # [items] true where `seen=auto` keeps a seen item
    type_names: Sequence[str] = ()
    interpretation: Interpretation = field(default_factory=Interpretation)
    # The encoders are empty unless the scorer uses attributes.
    user_encoder: AttributeEncoder = field(default_factory=AttributeEncoder)
    item_encoder: AttributeEncoder = field(default_factory=AttributeEncoder)
    type_weights: Array | None = None  # one for each of `type_names`
    bought_together: BoughtTogether | None = None
    _representative_ids: dict[str, str] = field(default_factory=dict)  # a variant for each group

    @cached_property
    def item_index(self) -> dict[str, int]:
        return {item_id: index for index, item_id in enumerate(self.item_ids)}

    @cached_property
    def type_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.type_names)}

    def update_items(self, items: Sequence[Item]) -> None:
        """Pass the attributes of `items` to a scorer that uses them, adding unknown products.

        A group keeps the attributes of its first described variant when other variants change.
        """
        if not len(self.item_encoder):
            return
        attributes_by_product = {}
        for product_id, item in select_representatives(items).items():
            if item.attributes and item.group_id is not None:
                self._representative_ids.setdefault(product_id, item.item_id)
            if self._representative_ids.get(product_id, item.item_id) == item.item_id:
                attributes_by_product[product_id] = item.attributes
        if not attributes_by_product:
            return
        item_index = self.item_index
        for product_id in attributes_by_product:
            item_index.setdefault(product_id, len(item_index))
        self.item_ids = list(item_index)
        indices = np.fromiter(map(item_index.get, attributes_by_product), np.int64)
        attributes = self.item_encoder.encode_rows([*attributes_by_product.values()])
        self.scorer.update_items(indices, attributes)
        popularity = self.popularity_model.item_vectors
        padding = popularity.new_zeros(1)
        self.popularity_model.item_vectors = pad_columns(popularity, indices, padding)
        added_count = len(item_index) - len(self.is_repeatable)
        self.is_repeatable = np.pad(self.is_repeatable, (0, added_count))

    def get_user_indices(self, user_keys: IntArray) -> IntArray:
        indices = np.searchsorted(self.user_keys, user_keys)
        is_trained = indices < np.searchsorted(self.user_keys, user_keys, side="right")
        return np.where(is_trained, indices, UNKNOWN_USER)

    def select_known_events(self, histories: Histories) -> Histories:
        return histories.select_events(histories.item < len(self.item_ids))

    def get_seen_mask(self, histories: Histories, seen: SeenPolicy) -> ExcludedPairs:
        """Return the (row, item) pairs of `histories` that the `seen` policy excludes."""
        is_known = histories.item < len(self.item_ids)
        events = histories.select_events(is_known & (histories.strength != 0) & (seen != "include"))
        if seen != "auto":
            return events.row, events.item
        is_excluded = (events.strength < 0) | ~self.is_repeatable[events.item]
        is_excluded &= events.get_last_occurrence_mask()
        return events.row[is_excluded], events.item[is_excluded]

    def recommend_items(
        self,
        histories: Histories,
        k: int,
        excluded_pairs: ExcludedPairs,
        excluded_items: IntArray = NO_ITEMS,
    ) -> RankedLists:
        """Return the top `k` items for each of `histories`."""
        scorer = self.scorer
        events, is_usable = self._select_scorer_events(histories)
        is_exhaustive = scorer.scores_all_items and not scorer.uses_index
        return self._select_top_k(
            events,
            k,
            Exclusions(excluded_pairs, excluded_items),
            scorer.select_top_k,
            is_personalised=is_usable & scorer.is_personalised,
            scores_per_row=len(self.item_ids) if is_exhaustive else k,
        )

    def find_similar_items(
        self,
        anchors: Histories,
        k: int,
        excluded_pairs: ExcludedPairs,
        excluded_items: IntArray = NO_ITEMS,
        mode: SimilarityMode = "alike",
    ) -> RankedLists:
        """Return the `k` items most similar to each row of `anchors`.

        In `mode` "together", co-purchased items come first. Anchors without any positive feedback
        in the training data are ignored.
        """
        scorer = self.scorer
        popularity = self.popularity_model.item_vectors[0]
        bought_together = self.bought_together if mode == "together" else None
        anchors = self.select_known_events(anchors)
        has_positives = (popularity[scorer.to_tensor(anchors.item)] > 0).cpu().numpy()
        anchors = anchors.select_events(has_positives).deduplicate_items()

        def select_similar_items(batch: Histories, k: int, exclusions: Exclusions) -> TopK:
            similar = scorer.find_similar_items(batch, k, exclusions, popularity)
            if not bought_together:
                return similar
            return bought_together.prepend_items(similar, batch, exclusions, len(popularity))

        uses_anchors = scorer.is_personalised or bought_together is not None
        return self._select_top_k(
            anchors,
            k,
            Exclusions(excluded_pairs, excluded_items),
            select_similar_items,
            is_personalised=(anchors.lengths > 0) & uses_anchors,
            scores_per_row=len(self.item_ids) if scorer.compares_all_items else k,
        )

    @torch.inference_mode()
    def rank_candidates(self, histories: Histories, candidates: Histories) -> RankedLists:
        """Sort each row of `candidates`. Unknown items come last, with the row's lowest score."""
        items, is_present = candidates.to_padded_matrix()
        is_known = is_present & (items < len(self.item_ids))
        events, is_usable = self._select_scorer_events(histories)
        is_personalised = is_usable & self.scorer.is_personalised
        scores = np.zeros(items.shape, dtype=np.float32)
        scores_per_row = max(
            items.shape[1] * len(self.scorer.item_vectors),
            len(self.item_ids) * self.scorer.scores_all_items,
        )
        if is_known.any():
            for scorer, rows in self._iterate_scorer_batches(is_personalised, scores_per_row):
                known_items = items[rows] * is_known[rows]
                scores[rows] = scorer.score_candidates(events.select_rows(rows), known_items)
        min_scores = scores.min(1, where=is_known, initial=np.inf, keepdims=True)
        scores = np.where(is_known, scores, np.nan_to_num(min_scores, posinf=0))
        # The item index breaks ties, so that the order of `candidates` has no effect.
        order = np.lexsort((items, -scores, ~is_present))
        rows = np.arange(len(order))[:, None]
        items = np.where(is_present, items, -1)
        return RankedLists(items[rows, order], scores[rows, order], is_personalised)

    @torch.inference_mode()
    def predict_ratings(self, histories: Histories, targets: Histories) -> Ratings:
        """Predict the ratings of `targets`. An unknown item gets the user's mean, and DEFER."""
        predictor = self.scorer
        assert isinstance(predictor, RatingPredictor)
        events, _ = self._select_scorer_events(histories)
        is_known = targets.item < len(self.item_ids)
        values = predictor.compute_mean_ratings(events)[targets.row]
        decisions = np.full(len(is_known), DEFER)
        predicted = predictor.predict_ratings(events, self.select_known_events(targets))
        values[is_known] = predicted.values
        decisions[is_known] = predicted.decisions
        return Ratings(values, decisions)

    @torch.inference_mode()
    def embed_histories(self, histories: Histories) -> tuple[IntArray, Array]:
        """Return the rows of `histories` that the scorer can encode, and their vectors."""
        events, is_usable = self._select_scorer_events(histories)
        rows = np.flatnonzero(is_usable)
        if not len(rows):
            return rows, np.empty(0, np.float32)
        return rows, self.scorer.encode_histories(events.select_rows(rows)).cpu().numpy()

    @torch.inference_mode()
    def _select_top_k(
        self,
        histories: Histories,
        k: int,
        exclusions: Exclusions,
        select_personalised: Callable[[Histories, int, Exclusions], TopK],
        *,
        is_personalised: BoolArray,
        scores_per_row: int,
    ) -> RankedLists:
        """Rank the `is_personalised` rows with `select_personalised`, and others by popularity."""
        k = min(k, len(self.item_ids))
        items = np.empty((len(histories), k), np.int64)
        scores = np.empty((len(histories), k), np.float32)
        for scorer, rows in self._iterate_scorer_batches(is_personalised, max(k, scores_per_row)):
            select_items = select_personalised if is_personalised[rows[0]] else scorer.select_top_k
            if len(rows) == len(histories):
                top_k = select_items(histories, k, exclusions)
            else:
                top_k = select_items(
                    histories.select_rows(rows), k, _select_exclusion_rows(exclusions, rows)
                )
            items[rows], scores[rows] = top_k
        return RankedLists(np.where(np.isfinite(scores), items, -1), scores, is_personalised)

    def _select_scorer_events(self, histories: Histories) -> tuple[Histories, BoolArray]:
        """Return the events of `histories` that the scorer uses, and a mask [B] of the rows with
        usable events or attributes.
        """
        if self.type_weights is not None:
            histories = histories.apply_type_weights(self.type_weights)
        events = self.scorer.select_events(self.select_known_events(histories))
        has_attributes = events.user_attributes.any(1) & self.scorer.uses_attributes
        return events, (events.lengths > 0) | has_attributes

    def _iterate_scorer_batches(
        self, is_personalised: BoolArray, scores_per_row: int
    ) -> Iterator[tuple[Scorer, IntArray]]:
        """Yield batches of rows, each with the model that scores it."""
        limit = _GPU_BATCH_LIMIT if self.scorer.item_vectors.is_cuda else _CPU_BATCH_LIMIT
        batch_size = min(limit.score_count // max(scores_per_row, 1), limit.row_count)
        assignments = (self.scorer, is_personalised), (self.popularity_model, ~is_personalised)
        for scorer, row_mask in assignments:
            for rows in iterate_batches(np.flatnonzero(row_mask), batch_size):
                yield scorer, rows


def _select_exclusion_rows(exclusions: Exclusions, rows: IntArray) -> Exclusions:
    """Return the `exclusions` of the ascending `rows`, renumbered by their index in `rows`."""
    pair_rows, pair_items = exclusions.pairs
    in_range = np.flatnonzero((pair_rows >= rows[0]) & (pair_rows <= rows[-1]))
    indices = np.searchsorted(rows, pair_rows[in_range])
    is_selected = rows[indices] == pair_rows[in_range]
    pairs = indices[is_selected], pair_items[in_range[is_selected]]
    return Exclusions(pairs, exclusions.unavailable_items)
