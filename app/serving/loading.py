"""Loads a model version, for the serving workers and for batch recommendation."""

from collections.abc import Mapping

import torch

from engine.catalogue.catalogue import Catalogue
from engine.recommender import Recommender
from engine.serialization import deserialize_pipeline
from storage.model_store.store import ModelArtifact
from storage.repositories.versions import VersionRecord


def load_recommender(
    record: VersionRecord,
    artifacts: Mapping[str, ModelArtifact],
    catalogue: Catalogue,
    device: torch.device,
) -> Recommender:
    """Build the recommender of `record` from `artifacts`, which are keyed by directory name.

    Tasks with the same directory share one pipeline.
    """
    pipeline_by_directory = {
        directory: deserialize_pipeline(artifact, device)
        for directory, artifact in artifacts.items()
    }
    pipeline_by_task = {
        task: pipeline_by_directory[entry["folder"]] for task, entry in record.pipelines.items()
    }
    return Recommender(record.version, pipeline_by_task, catalogue)
