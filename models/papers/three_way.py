"""Three-way decisions: accept, defer or reject, by how a user's neighbours rate a genre."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from domain.arrays import Array, BoolArray, IntArray, iterate_batches
from domain.histories import Histories
from models import stored_names
from models.base.rating_predictor import DecisionCosts
from models.base.scorer import Count
from models.ops.sparse import Csr

_POSITIVE_LABEL = 2  # a user's label in a genre is negative (0), uncertain (1) or positive
_LABEL_THRESHOLDS = (0.4, 0.6)  # the fractions of positive ratings from which it is 1, and 2
_COSINE_BATCH_SIZE = 2**22


class ThreeWayConfig(DecisionCosts, frozen=True):
    min_similarity: float = Field(0.4, gt=0, le=1, alias="similarity")  # delta, a cosine
    # p is the fraction of neighbours that have the positive label, or the user's own.
    target_label: Literal["likes", "own"] = Field("likes", alias="concept")
    max_indexed_users: Count = Field(4000, alias="panel")  # those with the most ratings


class _GenreRatings(NamedTuple):
    matrix: Csr  # [B G, M] one row per user and genre
    norms: Array  # [B, G] infinite for an empty row
    labels: Array  # [B, G] -1 for an empty row


class NeighbourIndex:
    """The P stored users who may be neighbours. Histories here have one rating per item.

    `tables` has the result of `build_tables`, `genres` [M, G] and the positive threshold.
    """

    def __init__(self, config: ThreeWayConfig, tables: Mapping[str, Array]) -> None:
        self.config = config
        self.tables = tables
        self.users = tables["panel_users"]  # [P] their rows at training time
        self.norms = tables["panel_norms"]  # [G, P]
        self.labels = tables["panel_labels"]  # [G, P]
        offsets = tables["panel_offsets"]
        arrays = tables["panel_ratings"], tables["panel_raters"], offsets
        self.ratings = csr_array(arrays, shape=(len(offsets) - 1, len(self.users)))  # [M, P]

    @staticmethod
    def build_tables(
        config: ThreeWayConfig, tables: Mapping[str, Array], histories: Histories
    ) -> dict[str, Array]:
        """Return the tables that index the longest of `histories`."""
        rows = np.argsort(-histories.lengths, kind="stable")[: config.max_indexed_users]
        indexed = histories.select_rows(rows)
        genre_ratings = _split_by_genre(indexed, tables)
        shape = len(tables["genres"]), len(indexed)
        ratings = csr_array((indexed.rating.astype(np.float32), (indexed.item, indexed.row)), shape)
        return {
            "panel_users": indexed.user,
            "panel_norms": genre_ratings.norms.T.copy(),
            "panel_labels": genre_ratings.labels.T.astype(np.int8, order="C"),
            "panel_ratings": ratings.data,
            "panel_raters": ratings.indices,
            "panel_offsets": ratings.indptr,
        }

    def compute_genre_probabilities(self, histories: Histories) -> Array:
        """Return p [B, G] for `histories`, counting each user too. It is NaN in unrated genres."""
        probabilities = np.empty((len(histories), len(self.norms)), dtype=np.float32)
        for rows, cosines, labels in self._iterate_neighbours(histories):
            uses_own_label = self.config.target_label == "own"
            targets = labels if uses_own_label else np.full_like(labels, _POSITIVE_LABEL)
            is_neighbour = cosines > 0
            is_match = is_neighbour & (self.labels == targets[..., None])
            fractions = (is_match.sum(2) + (labels == targets)) / (1 + is_neighbour.sum(2))
            probabilities[rows] = np.where(labels < 0, np.nan, fractions)
        return probabilities

    def compute_neighbour_means(self, histories: Histories, targets: Histories) -> Array:
        """Return the neighbours' cosine-weighted mean rating of each item in `targets`, or NaN."""
        means = np.full(len(targets.item), np.nan)
        for rows, cosines, _ in self._iterate_neighbours(histories):
            pairs = np.arange(targets.offsets[rows[0]], targets.offsets[rows[-1] + 1])
            pairs = pairs[targets.item[pairs] < self.ratings.shape[0]]
            ratings = self.ratings[targets.item[pairs]].tocoo()
            pair = pairs[ratings.row]
            rater_cosines = cosines[targets.row[pair] - rows[0], :, ratings.col]
            weights = (rater_cosines * self.tables["genres"][targets.item[pair]]).sum(1)
            weighted_sums = np.bincount(ratings.row, weights * ratings.data, len(pairs))
            total_weights = np.bincount(ratings.row, weights, len(pairs))
            is_rated = total_weights > 0
            means[pairs[is_rated]] = weighted_sums[is_rated] / total_weights[is_rated]
        return means

    def _iterate_neighbours(self, histories: Histories) -> Iterator[tuple[IntArray, Array, Array]]:
        """Yield batches of rows of `histories`, their cosines [b, G, P] and their labels [b, G].

        The cosine with a user who is not a neighbour is 0.
        """
        batch_size = _COSINE_BATCH_SIZE // self.norms.size
        for rows in iterate_batches(np.arange(len(histories)), batch_size):
            batch = histories.select_rows(rows)
            matrix, norms, labels = _split_by_genre(batch, self.tables)
            products = (matrix[:, : self.ratings.shape[0]] @ self.ratings).toarray()
            cosines = products.reshape(*norms.shape, -1) / norms[..., None] / self.norms
            is_other_user = self.users != batch.user[:, None, None]  # their own row may be stale
            is_neighbour = is_other_user & (cosines >= self.config.min_similarity - 1e-6)
            yield rows, cosines * is_neighbour, labels


def compute_pair_probabilities(
    genre_probabilities: Array, genres: BoolArray, pairs: Histories
) -> Array:
    """Return p for each of `pairs`: the mean `genre_probabilities` of the item's rated `genres`."""
    probabilities = genre_probabilities[pairs.row]
    is_counted = genres[pairs.item] & ~np.isnan(probabilities)
    with np.errstate(invalid="ignore"):
        means: Array = np.sum(probabilities, axis=1, where=is_counted) / is_counted.sum(1)
    return means


def _split_by_genre(histories: Histories, tables: Mapping[str, Array]) -> _GenreRatings:
    genres = tables["genres"]
    item_count, genre_count = genres.shape
    event, genre = np.nonzero(genres[histories.item])
    row = histories.row[event] * genre_count + genre
    rating = histories.rating[event]
    row_count = len(histories) * genre_count

    def sum_rows(weights: Array | None) -> Array:
        return np.bincount(row, weights, row_count).reshape(len(histories), -1)

    counts = sum_rows(None)
    positive_counts = sum_rows(rating >= tables[stored_names.POSITIVE_THRESHOLD])
    squares = sum_rows(rating**2)
    positive_fractions = positive_counts / np.maximum(counts, 1)
    labels = np.searchsorted(_LABEL_THRESHOLDS, positive_fractions, side="right")
    entries = rating.astype(np.float32), (row, histories.item[event])
    return _GenreRatings(
        matrix=csr_array(entries, (row_count, item_count)),
        norms=np.where(squares > 0, np.sqrt(squares), np.inf).astype(np.float32),
        labels=np.where(counts > 0, labels, -1).astype(np.int8),
    )
