"""Signal selection by ablation.

One ranker is trained with signal dropout. Masking a signal's features then measures its gain,
without the cost or the variance of retraining.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from domain.arrays import Array, BoolArray
from models.two_stage.examples import RankingExamples
from models.two_stage.ranker import Ranker
from training.evaluation.holdout import HOLDOUT_K

# Adjacent lists share a user or session, so standard errors are computed over contiguous blocks.
_BLOCK_COUNT = 20
_STANDARD_ERRORS = 1.5
_MIN_LIST_COUNT = 100


class SignalDecision(NamedTuple):
    is_selected: bool
    gain: float | None  # DCG gain, relative to the DCG without it. None with too few examples.


def select_signals(
    ranker: Ranker,
    examples: RankingExamples,
    minimum_gains: Mapping[str, float],
    needs_significance: set[str],
) -> dict[str, SignalDecision]:
    """Select signals by backward elimination, until each gain exceeds its `minimum_gains` entry.

    A gain within noise of that minimum selects a signal, unless it is in `needs_significance`.
    """
    if len(examples) < _MIN_LIST_COUNT:
        return {
            name: SignalDecision(name not in needs_significance, gain=None)
            for name in minimum_gains
        }
    dropped: dict[str, SignalDecision] = {}
    while remaining_names := [name for name in minimum_gains if name not in dropped]:
        feature_mask = ~np.isin(examples.feature_signals, list(dropped))
        full_dcg = _compute_block_dcg(ranker, examples, feature_mask)
        gains = {}
        margins = {}
        for name in remaining_names:
            ablation_mask = feature_mask & (examples.feature_signals != name)
            ablated_dcg = _compute_block_dcg(ranker, examples, ablation_mask)
            block_gains = (full_dcg - ablated_dcg) / max(ablated_dcg.mean(), 1e-9)
            tolerance = _STANDARD_ERRORS * block_gains.std(ddof=1) / np.sqrt(_BLOCK_COUNT)
            if name in needs_significance:
                tolerance = -tolerance
            gains[name] = float(block_gains.mean())
            margins[name] = gains[name] - minimum_gains[name] + tolerance
        weakest_name = min(remaining_names, key=margins.__getitem__)
        if margins[weakest_name] > 0:
            return dropped | {name: SignalDecision(True, gains[name]) for name in remaining_names}
        dropped[weakest_name] = SignalDecision(False, gains[weakest_name])
    return dropped


def _compute_block_dcg(ranker: Ranker, examples: RankingExamples, feature_mask: BoolArray) -> Array:
    """Return the mean DCG of each block of lists, with ranks estimated from sampled negatives."""
    ranks = ranker.estimate_ranks(examples, feature_mask)
    is_hit = examples.is_retrieved & (ranks < HOLDOUT_K)
    gains = is_hit / np.log2(2 + ranks) * examples.loss_weights.numpy()
    blocks = examples.list_indices * _BLOCK_COUNT // len(examples)
    return np.bincount(blocks, gains, _BLOCK_COUNT) / len(examples) * _BLOCK_COUNT
