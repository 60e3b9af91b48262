"""implicit's ALS as a scorer, tuned on a holdout of the training set and evaluated as `auto` is."""

from functools import cache
from itertools import product

import numpy as np
import torch
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits
from torch import Tensor

from domain.dataset import Dataset
from domain.histories import UNKNOWN_USER, Histories
from engine.pipeline import Pipeline
from models.base.scorer import Config, Scorer
from models.ops.graph import build_binary_matrix
from training.evaluate import Split
from training.evaluation.holdout import build_holdout_cases
from training.evaluation.tasks import evaluate_cases, split_holdout
from training.fit.pipeline_builder import build_pipeline

FACTOR_COUNTS = (32, 64, 128, 256)
# The candidate values of (regularization, alpha).
LOSS_WEIGHTS = ((10, 1), (20, 2), (40, 2), (60, 5), (30, 10), (100, 10), (100, 40), (30, 40))


class ALSConfig(Config, frozen=True):
    """The keyword arguments of `AlternatingLeastSquares`."""

    factors: int
    regularization: float
    alpha: float


class ALS(Scorer):
    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        positives = build_binary_matrix(data.group_by_user().select_positives(), data.item_count)
        with threadpool_limits(1, "blas"):
            self.model = AlternatingLeastSquares(**dict(self.config), random_state=0)
            self.model.fit(csr_matrix(positives), show_progress=False)
        self.item_vectors = torch.from_numpy(self.model.item_factors.T.copy())

    def encode_histories(self, histories: Histories) -> Tensor:
        vectors = self.model.user_factors[histories.user]
        new_rows = np.flatnonzero(histories.user == UNKNOWN_USER)
        if len(new_rows):
            item_count = len(self.model.item_factors)
            positives = build_binary_matrix(histories.select_rows(new_rows), item_count)
            vectors[new_rows] = self.model.recalculate_user(new_rows, csr_matrix(positives))
        return torch.from_numpy(vectors)


def _fit_pipeline(data: Dataset, factor_count: int, loss_weights: tuple[float, float]) -> Pipeline:
    regularization, alpha = loss_weights
    scorer = ALS(ALSConfig(factors=factor_count, regularization=regularization, alpha=alpha))
    return build_pipeline(scorer, data, "recommend", torch.device("cpu"), np.random.default_rng(0))


def evaluate_tuned_als(split: Split, k: int) -> dict[str, float]:
    """Return the metrics at `k` on `split`, and the hyperparameters that tuning selected.

    Tuning ranks `LOSS_WEIGHTS` at 64 factors, then tries each of `FACTOR_COUNTS` with the top two.
    """
    rng = np.random.default_rng(0)
    train, validation = split_holdout(split.train, "recommend", 0.1, rng, by_time=False)
    cases = build_holdout_cases("recommend", train, validation, rng)

    @cache
    def compute_ndcg(factor_count: int, loss_weights: tuple[float, float]) -> float:
        pipeline = _fit_pipeline(train, factor_count, loss_weights)
        return evaluate_cases(pipeline, "recommend", cases, k).means["ndcg"]

    top_weights = sorted(LOSS_WEIGHTS, key=lambda weights: compute_ndcg(64, weights))[-2:]
    best = max(product(FACTOR_COUNTS, top_weights), key=lambda settings: compute_ndcg(*settings))
    pipeline = _fit_pipeline(split.train, *best)
    metrics = evaluate_cases(pipeline, "recommend", split.cases, k).means
    return metrics | dict(pipeline.scorer.config)
