"""Builds the pipeline around a scorer, before any gradient descent."""

import numpy as np
import torch

from domain.arrays import BoolArray
from domain.dataset import Dataset
from domain.repeat_stats import MIN_REPEAT_RATE, RepeatStats
from engine.pipeline import Pipeline
from models.base.scorer import Config, Scorer
from models.baselines.popular import PopularityModel
from models.registry import Task

# Within a session, a few events without a repeat are weak evidence against an item.
_SESSION_PRIOR_COUNT = 10


def build_pipeline(
    scorer: Scorer, data: Dataset, task: Task, device: torch.device, rng: np.random.Generator
) -> Pipeline:
    popularity_model = PopularityModel(Config())
    for model in (scorer, popularity_model):
        model.to(device).initialise_state(data, rng)
    pipeline = Pipeline(
        scorer=scorer,
        popularity_model=popularity_model,
        item_ids=data.item_ids,
        user_keys=data.user_keys,
        is_repeatable=find_repeatable_items(data, task),
        type_names=data.type_names,
        interpretation=data.interpretation,
        type_weights=data.type_weights,
    )
    if scorer.uses_attributes:
        pipeline.user_encoder = data.user_attribute_encoder
        pipeline.item_encoder = data.item_attribute_encoder
    return pipeline


def find_repeatable_items(data: Dataset, task: Task) -> BoolArray:
    """Return a mask [items] of those that users repeat, which `seen=auto` does not exclude."""
    if task == "session":
        stats = RepeatStats.from_dataset(data, within_sessions=True)
        return stats.compute_item_rates(data.item_count, _SESSION_PRIOR_COUNT) >= MIN_REPEAT_RATE
    return RepeatStats.from_dataset(data).compute_item_rates(data.item_count) >= MIN_REPEAT_RATE
