"""Exports the embeddings of a model version, for `nextpick models export`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from app.admin.models import require_version
from app.batch.recommend import load_user_queries
from domain.arrays import Array
from domain.items import is_group
from engine.catalogue.catalogue import Catalogue
from engine.catalogue_view import CatalogueView
from engine.queries import Query, build_user_histories
from engine.serialization import deserialize_pipeline
from models.registry import MODELS
from storage.database import Database
from storage.model_store.store import ModelStore
from storage.repositories.catalogue import read_all_items
from storage.repositories.users import iterate_user_id_batches


class _EmbeddingTable(NamedTuple):
    ids: list[str]
    vectors: Array  # [len(ids), embedding_dim]


def export_embeddings(
    database: Database, store: ModelStore, version: str | None, output_directory: Path
) -> Iterator[str]:
    """Write each model of `version` under `output_directory`, and yield a summary line for each."""
    record = require_version(database, version)
    items = read_all_items(database)
    catalogue = Catalogue()
    catalogue.update_items(items)
    # Tasks that share an artifact are exported once.
    task_by_directory = {pipeline["folder"]: task for task, pipeline in record.pipelines.items()}
    for directory, task in task_by_directory.items():
        model_name = record.pipelines[task]["model"]
        pipeline = deserialize_pipeline(store.load_artifact(directory), torch.device("cpu"))
        pipeline.update_items(items)
        if (vectors := pipeline.scorer.get_item_embeddings()) is None:
            yield f"{model_name} has no embeddings."
            continue
        embedding_dim = vectors.shape[1]
        view = CatalogueView(pipeline, catalogue)
        item_ids = [item_id for item_id in pipeline.item_ids if not is_group(item_id)]
        item_ids += view.index_map.aliases
        tables = {"item": _EmbeddingTable(item_ids, vectors[view.get_item_indices(item_ids)])}
        if task != "session":  # a session encoder has no user embeddings
            tables["user"] = _embed_users(database, view, embedding_dim)
        needs_suffix = task == "session" and "recommend" in MODELS[model_name].tasks
        path = output_directory / (f"{model_name}-session" if needs_suffix else model_name)
        path.mkdir(parents=True, exist_ok=True)
        for entity, table in tables.items():
            np.save(path / f"{entity}s.npy", np.ascontiguousarray(table.vectors))
            (path / f"{entity}_ids.json").write_text(json.dumps(table.ids))
        counts = " and ".join(f"{len(table.ids):,} {entity}s" for entity, table in tables.items())
        yield f"{path}: {counts}, {embedding_dim} dimensions."


def _embed_users(database: Database, view: CatalogueView, embedding_dim: int) -> _EmbeddingTable:
    """Embed the current history of every user who has events or attributes that the model uses."""
    embedded_ids: list[str] = []
    vector_batches = [np.empty((0, embedding_dim), dtype=np.float32)]
    for user_ids in iterate_user_id_batches(database):
        queries = load_user_queries(database, user_ids, Query("recommend"))
        rows, vectors = view.pipeline.embed_histories(build_user_histories(view, queries))
        embedded_ids += [user_ids[row] for row in rows]
        vector_batches.append(vectors.astype(np.float32).reshape(-1, embedding_dim))
    return _EmbeddingTable(embedded_ids, np.concatenate(vector_batches))
