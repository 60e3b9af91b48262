"""The speed and recall of a dot-product model's ANN index, compared with exact scoring."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

from domain.histories import Histories
from engine.pipeline import Pipeline
from engine.serialization import deserialize_pipeline
from storage.database import open_database
from storage.model_store.store import ModelStore
from storage.repositories import versions
from training.loading import load_dataset

BATCH_COUNT = 60
K = 20


def time_lists(label: str, pipeline: Pipeline, batches: list[Histories]) -> np.ndarray:
    """Print the throughput of `pipeline` on `batches`, and return its lists: [users, K]."""

    def recommend_batch(batch: Histories) -> np.ndarray:
        return pipeline.recommend_items(batch, K, pipeline.get_seen_mask(batch, "exclude")).items

    recommend_batch(batches[0])  # This call warms up the kernels.
    start_time = time.perf_counter()
    lists = np.vstack([recommend_batch(batch) for batch in batches])
    print(f"{label}: {len(lists) / (time.perf_counter() - start_time):,.0f} lists per second")
    return lists


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path, help="its active recommend model must be indexable")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=16, help="the number of users per batch")
    options = parser.parse_args()

    torch.set_num_threads(1)
    database = open_database(f"sqlite:///{options.home}/nextpick.db")
    directory = versions.get_active_version(database).pipelines["recommend"]["folder"]
    artifact = ModelStore(options.home / "models").load_artifact(directory)
    pipeline = deserialize_pipeline(artifact, torch.device(options.device))
    histories = load_dataset(database).group_by_user()
    samples = np.random.default_rng(1).integers(len(histories), size=(BATCH_COUNT, options.batch))
    batches = [histories.select_rows(rows) for rows in samples]

    print(f"{len(pipeline.item_ids):,} items; uses an index: {pipeline.scorer.uses_index}")
    approximate_lists = time_lists("as stored", pipeline, batches)
    pipeline.scorer.index.tables.clear()
    exact_lists = time_lists("exact", pipeline, batches)
    recall = (approximate_lists[:, :, None] == exact_lists[:, None]).any(2).mean()
    print(f"recall of the exact top {K}: {recall:.1%}")


if __name__ == "__main__":
    main()
