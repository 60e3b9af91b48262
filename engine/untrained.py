"""The popularity list that is served until a model version is active."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from domain.feedback import ITEM_ID_INDEX, POSITIVE, Feedback, get_strength
from domain.feedback_inference import infer_from_histories
from engine.catalogue.catalogue import Catalogue
from engine.pipeline import Pipeline
from engine.recommender import Recommender
from models.base.scorer import Config
from models.baselines.popular import PopularityModel


def build_untrained_recommender(
    histories: Sequence[Sequence[Feedback]], catalogue: Catalogue
) -> Recommender:
    """Rank items by how many `histories`, one for each actor, have positive feedback on them."""
    interpretation = infer_from_histories(histories)
    actor_counts = Counter[str]()
    for history in histories:
        positives = (event for event in history if get_strength(interpretation, event) == POSITIVE)
        actor_counts.update({event[ITEM_ID_INDEX]: 1 for event in positives})
    popularity = np.array([count / len(histories) for count in actor_counts.values()], np.float32)
    model = PopularityModel(Config())
    model.restore_arrays({"item_vectors": popularity[None]})
    pipeline = Pipeline(
        scorer=model,
        popularity_model=model,
        item_ids=list(actor_counts),
        user_keys=np.empty(0, np.int64),
        is_repeatable=np.zeros(len(popularity), bool),
        interpretation=interpretation,
    )
    return Recommender(None, {"recommend": pipeline}, catalogue)
