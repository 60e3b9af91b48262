"""The interface of a model that predicts ratings, and the costs of its three-way decisions."""

from abc import abstractmethod
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
from pydantic import PositiveFloat, model_validator

from domain.arrays import Array, IntArray
from domain.histories import Histories
from models import stored_names
from models.base.scorer import Config, Scorer

Decision = Literal["accept", "defer", "reject"]
DECISIONS: tuple[Decision, ...] = get_args(Decision)
ACCEPT, DEFER, REJECT = range(3)

_PROBABILITY_TOLERANCE = 1e-6  # So that a rounded 4 / 5 reaches a threshold of 0.8.


class Ratings(NamedTuple):
    values: Array
    decisions: IntArray  # Indices into `DECISIONS`.


class DecisionCosts(Config, frozen=True):
    """The cost of each wrong or deferred decision. A correct decision costs zero."""

    false_accept_cost: PositiveFloat = 90  # lambda_PN
    defer_positive_cost: PositiveFloat = 18  # lambda_BP
    defer_negative_cost: PositiveFloat = 18  # lambda_BN
    false_reject_cost: PositiveFloat = 45  # lambda_NP

    @property
    def alpha(self) -> float:
        """The probability of a positive rating from which accepting has the lowest cost."""
        saving = self.false_accept_cost - self.defer_negative_cost
        return saving / (saving + self.defer_positive_cost)

    @property
    def beta(self) -> float:
        """The probability of a positive rating up to which rejecting has the lowest cost."""
        total = self.defer_negative_cost + self.false_reject_cost - self.defer_positive_cost
        return self.defer_negative_cost / total

    @model_validator(mode="after")
    def _require_deferral_region(self) -> Self:
        is_deferral_cheaper = (
            self.defer_negative_cost < self.false_accept_cost
            and self.defer_positive_cost < self.false_reject_cost
        )
        if not is_deferral_cheaper or self.beta > self.alpha:
            raise ValueError(
                f"with defer_liked={self.defer_positive_cost:g} and "
                f"defer_disliked={self.defer_negative_cost:g}, deferring would never pay; "
                "lower them, or raise accept_disliked and reject_liked"
            )
        return self

    def select_decisions(self, probabilities: Array) -> IntArray:
        """Return the lowest-cost decision for each of `probabilities`. NaN is deferred."""
        is_accepted = probabilities >= self.alpha - _PROBABILITY_TOLERANCE
        is_rejected = probabilities <= self.beta + _PROBABILITY_TOLERANCE
        return np.select([is_accepted, is_rejected], [ACCEPT, REJECT], DEFER)


class RatingPredictor(Scorer):
    """Predicts ratings. It serves no lists, because a high rating does not predict a click."""

    @property
    def positive_threshold(self) -> float:
        """The lowest rating for which accepting is the correct decision."""
        return float(self.tables[stored_names.POSITIVE_THRESHOLD][0])

    def select_events(self, histories: Histories) -> Histories:
        return histories.select_ratings()

    @abstractmethod
    def predict_ratings(self, histories: Histories, targets: Histories) -> Ratings:
        """Predict, for each row of `histories`, the ratings of that row's items in `targets`."""

    def compute_mean_ratings(self, histories: Histories) -> Array:
        """Return each history's mean rating, which is the prediction for an unknown item."""
        global_mean, _, min_rating, max_rating = self.tables[stored_names.RATING_STATS]
        totals = np.bincount(histories.row, histories.rating, len(histories))
        means = np.where(histories.lengths, totals / np.maximum(histories.lengths, 1), global_mean)
        return means.clip(min_rating, max_rating)

    def store_rating_scale(self, ratings: Array, levels: Array, rating_scale: float) -> None:
        """Store the positive threshold and the mean, standard deviation and range of `ratings`.

        `levels` are the ascending values that the model distinguishes; `rating_scale` is the log's.
        """
        threshold = rating_scale / 2
        if levels[0] >= 0:  # On an unsigned scale, 4 of 5 and 6 of 7 are positive.
            threshold = max(0.8 * min(levels[-1], rating_scale), threshold)
        stats = [ratings.mean(), ratings.std() or 1, levels[0], levels[-1]]
        self.tables[stored_names.POSITIVE_THRESHOLD] = np.array([threshold])
        self.tables[stored_names.RATING_STATS] = np.array(stats)
