"""Conversion of a pipeline to and from JSON and plain arrays."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from domain.arrays import Array
from domain.attribute_encoder import AttributeEncoder
from domain.feedback import Interpretation
from engine.pipeline import Pipeline
from models import stored_names
from models.base.scorer import Config
from models.base.serializable import Serializable
from models.baselines.popular import PopularityModel
from models.bought_together import BoughtTogether
from models.registry import MODELS

# The manifest, the item ids and the arrays, as the model store reads and writes them.
SerializedPipeline = tuple[Mapping[str, Any], list[str], Mapping[str, Array]]


def serialize_pipeline(pipeline: Pipeline, model: str) -> SerializedPipeline:
    """Return the stored form of `pipeline`, whose scorer has the registry name `model`."""
    manifest = {
        "model": model,
        "config": pipeline.scorer.config.model_dump(),
        "interpretation": asdict(pipeline.interpretation),
        "type_names": pipeline.type_names,
        stored_names.USER_ENCODER: pipeline.user_encoder.to_manifest(),
        stored_names.ITEM_ENCODER: pipeline.item_encoder.to_manifest(),
    }
    arrays = {"user_keys": pipeline.user_keys, stored_names.IS_REPEATABLE: pipeline.is_repeatable}
    if pipeline.type_weights is not None:
        arrays["type_weights"] = pipeline.type_weights
    modules = {
        stored_names.SCORER: pipeline.scorer,
        stored_names.POPULARITY_MODEL: pipeline.popularity_model,
        stored_names.BOUGHT_TOGETHER: pipeline.bought_together,
    }
    for prefix, module in modules.items():
        if module is not None:
            arrays |= {f"{prefix}.{name}": array for name, array in module.export_arrays().items()}
    return manifest, pipeline.item_ids, arrays


def deserialize_pipeline(serialized: SerializedPipeline, device: torch.device) -> Pipeline:
    """Return the pipeline stored in `serialized`, with its weights on `device`."""
    manifest, item_ids, arrays = serialized

    def restore_module[Module: Serializable](module: Module, prefix: str) -> Module:
        names = (name for name in arrays if name.startswith(f"{prefix}."))
        module.restore_arrays({name.removeprefix(f"{prefix}."): arrays[name] for name in names})
        return module.to(device).eval().requires_grad_(False)

    entry = MODELS[manifest["model"]]
    scorer = entry.build_model(entry.config_class.model_validate(manifest["config"]))
    bought_together = restore_module(BoughtTogether(), stored_names.BOUGHT_TOGETHER)
    return Pipeline(
        scorer=restore_module(scorer, stored_names.SCORER),
        popularity_model=restore_module(PopularityModel(Config()), stored_names.POPULARITY_MODEL),
        item_ids=item_ids,
        user_keys=arrays["user_keys"],
        is_repeatable=arrays[stored_names.IS_REPEATABLE],
        type_names=manifest["type_names"],
        interpretation=_read_interpretation(manifest),
        user_encoder=AttributeEncoder.from_manifest(manifest[stored_names.USER_ENCODER]),
        item_encoder=AttributeEncoder.from_manifest(manifest[stored_names.ITEM_ENCODER]),
        type_weights=arrays.get("type_weights"),
        bought_together=bought_together if bought_together.tables else None,
    )


def _read_interpretation(manifest: Mapping[str, Any]) -> Interpretation:
    """Return the rules of training. A manifest of Nextpick 0.1.0 has only `rating_scale`."""
    if "interpretation" in manifest:
        return Interpretation(**manifest["interpretation"])
    rating_scale = manifest["rating_scale"]
    return Interpretation(
        rating_kind="unsigned",
        rating_scale=rating_scale,
        minimum_rating=-2 * rating_scale,
        maximum_rating=2 * rating_scale,
        void_kinds=(),
        version=1,
    )
