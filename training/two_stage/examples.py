"""Construction of the ranker's examples from held-out events, including negative sampling."""

from typing import cast

import numpy as np
import torch

from domain.arrays import Array, IntArray, encode_pairs
from domain.dataset import Dataset
from domain.histories import Histories
from engine.pipeline import Pipeline, SeenPolicy
from models.ops.item_tables import NO_INDICES, map_row_batches
from models.ops.topk import Exclusions
from models.registry import Task
from models.two_stage.examples import (
    HEAD_NEGATIVE_COUNT,
    RANDOM_NEGATIVE_COUNT,
    TAIL_NEGATIVE_COUNT,
    RankingExamples,
)
from models.two_stage.model import TwoStageModel
from models.two_stage.signals.context import DataProfile
from training.evaluation.cases import build_point_in_time_cases
from training.evaluation.tasks import MAX_EVENTS_PER_CASE, build_cases

_MAX_POSITIVES_PER_LIST = 48
_MAX_WEIGHTED_POSITIVE_COUNT = 400  # Bounds the weight of a crawler's lists.
_MAX_CASES_PER_USER = 8
# A user gets several cases only while the totals stay below these.
_TARGET_CASE_COUNT = 20_000
_TARGET_EVENT_COUNT = 500_000
_UNRETRIEVED_WEIGHT = 0.5  # A positive outside the candidates matters only to `rank`.
_UNRETRIEVED_WEIGHT_WITH_REPEATS = 0.05  # Such positives are frequent enough to dominate the loss.
_LIST_BATCH_SIZE = 256


def estimate_list_count(held_out: Dataset, profile: DataProfile) -> int:
    """Return the approximate number of lists that the events of `held_out` can supply."""
    if profile.is_session_based:
        return int((np.bincount(held_out.session).clip(max=MAX_EVENTS_PER_CASE) - 1).sum())
    cases_per_user = _compute_cases_per_user(held_out, profile)
    return int(np.bincount(held_out.user).clip(max=cases_per_user).sum())


def _compute_cases_per_user(held_out: Dataset, profile: DataProfile) -> int:
    """Return the number of point-in-time cases per user, which is higher in a small `held_out`."""
    if not profile.has_timestamps:
        return 1
    case_limit = _TARGET_CASE_COUNT // (1 + held_out.user_count)
    event_limit = _TARGET_EVENT_COUNT // (1 + len(held_out))
    return max(min(case_limit, event_limit, _MAX_CASES_PER_USER), 1)


def build_ranking_examples(
    pipeline: Pipeline,
    task: Task,
    train: Dataset,
    held_out: Dataset,
    max_list_count: int,
    rng: np.random.Generator,
) -> RankingExamples:
    """Return at most `max_list_count` lists, ordered by user or session.

    The scorer of `pipeline` is a two-stage model whose signals were fitted on `train`.
    """
    model = cast(TwoStageModel, pipeline.scorer)
    profile = model.config.profile
    seen: SeenPolicy = "include" if profile.is_session_based else "auto"
    if profile.is_session_based:
        cases = build_cases(
            task,
            train,
            held_out,
            rng,
            fold_in_new_users=False,
            max_session_length=MAX_EVENTS_PER_CASE,
        )
    else:
        cases_per_user = _compute_cases_per_user(held_out, profile)
        cases = build_point_in_time_cases(train, held_out, cases_per_user)
    cases = cases.select_rows(np.sort(rng.permutation(len(cases))[: 2 * max_list_count]))
    seen_pairs = encode_pairs(*pipeline.get_seen_mask(cases.histories, seen))
    is_seen = np.isin(encode_pairs(cases.targets.row, cases.targets.item), seen_pairs)
    positives = pipeline.select_known_events(cases.targets.select_events(~is_seen))
    histories = model.select_events(pipeline.select_known_events(cases.histories))
    usable_rows = np.flatnonzero((histories.lengths > 0) & (positives.lengths > 0))
    rows = np.sort(rng.permutation(usable_rows)[:max_list_count])
    seed = rng.integers(2**32)

    def build_batch(indices: IntArray) -> RankingExamples:
        batch_rows = rows[indices]
        excluded_pairs = pipeline.get_seen_mask(cases.histories.select_rows(batch_rows), seen)
        return _build_lists(
            model,
            histories.select_rows(batch_rows),
            positives.select_rows(batch_rows),
            Exclusions(excluded_pairs, NO_INDICES),
            np.random.default_rng([seed, indices[0]]),
        )

    if not len(rows):  # The ranker still needs the features' signals and prior weights.
        placeholder = Histories.from_items(np.arange(2), np.zeros(1, np.int64))
        no_exclusions = Exclusions((NO_INDICES, NO_INDICES), NO_INDICES)
        return _build_lists(model, placeholder, placeholder, no_exclusions, rng).drop_lists()
    return RankingExamples.from_batches(map_row_batches(build_batch, len(rows), _LIST_BATCH_SIZE))


def _build_lists(
    model: TwoStageModel,
    histories: Histories,
    positives: Histories,
    exclusions: Exclusions,
    rng: np.random.Generator,
) -> RankingExamples:
    candidate_count = model.config.candidate_count
    item_count = model.item_vectors.shape[1]
    context = model.build_context(histories)
    candidates = model.retrieve_candidates(context, candidate_count, exclusions)
    negatives = sample_negatives(candidates, item_count, exclusions, rng)
    tail_weight = (candidate_count - HEAD_NEGATIVE_COUNT) / TAIL_NEGATIVE_COUNT
    stratum_weights = np.array([1, tail_weight, item_count / RANDOM_NEGATIVE_COUNT], np.float32)
    stratum_sizes = [HEAD_NEGATIVE_COUNT, TAIL_NEGATIVE_COUNT, RANDOM_NEGATIVE_COUNT]
    is_negative = (negatives >= 0) & ~positives.contains_items(negatives)
    negative_weights = np.repeat(stratum_weights, stratum_sizes) * is_negative

    sampled = _sample_positives(positives, rng)
    is_match = candidates[sampled.row] == sampled.item[:, None]
    merged_ranks = np.where(is_match, np.arange(candidate_count), candidate_count).min(1)
    positive_strata = np.digitize(merged_ranks, [HEAD_NEGATIVE_COUNT, candidate_count])
    is_retrieved = merged_ranks < candidate_count
    loss_weights = _compute_loss_weights(positives, sampled, is_retrieved, model.config.profile)

    padded_positives, is_valid = sampled.to_padded_matrix()
    features = model.compute_features(context, np.hstack([negatives.clip(min=0), padded_positives]))
    feature_signals, prior_weights = _describe_features(model, len(features))
    negative_features, positive_features = (
        torch.from_numpy(features)
        .permute(1, 2, 0)
        .split([negatives.shape[1], is_valid.shape[1]], dim=1)
    )
    return RankingExamples(
        negatives=negative_features.to(torch.bfloat16, memory_format=torch.contiguous_format),
        negative_sampling_weights=torch.from_numpy(negative_weights),
        positive_counts=sampled.lengths,
        positives=positive_features[torch.from_numpy(is_valid)].bfloat16(),
        positive_sampling_weights=torch.from_numpy(stratum_weights[positive_strata]),
        loss_weights=torch.from_numpy(loss_weights).float(),
        is_retrieved=is_retrieved,
        feature_signals=feature_signals,
        prior_weights=prior_weights,
    )


def sample_negatives(
    candidates: IntArray, item_count: int, exclusions: Exclusions, rng: np.random.Generator
) -> IntArray:
    """Sample negatives, stratified by the merged order of `candidates`, whatever their source.

    Each row holds the first candidates, a sample of the other candidates, and a sample of the
    catalogue. In that last stratum, -1 replaces candidates and items in `exclusions`.
    """
    list_count, candidate_count = candidates.shape
    rows = np.arange(list_count)[:, None]
    tail_order = rng.random((list_count, candidate_count - HEAD_NEGATIVE_COUNT)).argsort(1)
    tail_items = candidates[rows, HEAD_NEGATIVE_COUNT + tail_order[:, :TAIL_NEGATIVE_COUNT]]
    random_items = rng.integers(item_count, size=(list_count, RANDOM_NEGATIVE_COUNT))
    rejected_pairs = np.append(encode_pairs(rows, candidates), encode_pairs(*exclusions.pairs))
    random_items[np.isin(encode_pairs(rows, random_items), rejected_pairs)] = -1
    return np.hstack([candidates[:, :HEAD_NEGATIVE_COUNT], tail_items, random_items])


def _sample_positives(positives: Histories, rng: np.random.Generator) -> Histories:
    """Return a uniform sample of at most `_MAX_POSITIVES_PER_LIST` events from each row."""
    permutation = np.lexsort((rng.random(len(positives.item)), positives.row))
    return positives.select_events(positives.age[permutation] < _MAX_POSITIVES_PER_LIST)


def _compute_loss_weights(
    positives: Histories, sampled: Histories, is_retrieved: Array, profile: DataProfile
) -> Array:
    """Return the loss weight of each event in `sampled`, which is a sample of `positives`."""
    # The square root is a compromise between equal weights for users and for events.
    list_weights = np.sqrt(positives.lengths.clip(max=_MAX_WEIGHTED_POSITIVE_COUNT))
    weights: Array = (list_weights / sampled.lengths)[sampled.row]
    weights *= sampled.strength / sampled.strength.mean()  # A purchase outweighs a view.
    unretrieved_weight = (
        _UNRETRIEVED_WEIGHT_WITH_REPEATS if profile.has_repeats else _UNRETRIEVED_WEIGHT
    )
    weights *= np.where(is_retrieved, 1, unretrieved_weight)
    return weights


def _describe_features(model: TwoStageModel, feature_count: int) -> tuple[Array, Array]:
    """Return the signal name and the prior weight of each of the `feature_count` features."""
    if feature_count != len(model.feature_names):
        raise ValueError(
            f"the signals computed {feature_count} features, but their feature_names declare "
            f"{len(model.feature_names)}: {', '.join(model.feature_names)}"
        )
    signal_names = []
    prior_weights = []
    for signal in model.signals.values():
        signal_feature_count = len(signal.feature_names)
        signal_names += [signal.name] * signal_feature_count
        prior_weights += [signal.prior_weight] + [0.0] * (signal_feature_count - 1)
    return np.array(signal_names), np.array(prior_weights, np.float32)
