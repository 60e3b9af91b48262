"""The code paths for large catalogues, tested on small ones with lowered thresholds."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.serialization import deserialize_pipeline, serialize_pipeline
from models.registry import MODELS
from models.training_spec import TrainingSpec
from storage.database import open_database
from tests.support.synthetic_data import make_dataset, make_histories
from training.fit.errors import InvalidTrainingRequestError
from training.fitting import Fitter
from training.loading import load_dataset

CPU = torch.device("cpu")
NO_PAIRS = (np.empty(0, np.int64),) * 2
CLUSTER_COUNT = 100
CLUSTER_SIZE = 60
ITEM_COUNT = CLUSTER_COUNT * CLUSTER_SIZE


@pytest.fixture(scope="module")
def histories():
    rng = np.random.default_rng(0)
    return [
        (user % CLUSTER_COUNT * CLUSTER_SIZE + rng.permutation(CLUSTER_SIZE)[:8]).tolist()
        for user in range(5000)
    ]


def fit_and_reload(data, model, **settings):
    spec = TrainingSpec(model=model, set=settings)
    pipeline, _ = Fitter("recommend", spec, CPU, 0, lambda *_: None).fit_pipeline(data)
    return deserialize_pipeline(serialize_pipeline(pipeline, model), CPU)


def test_ann_index_has_high_recall_and_respects_exclusions(histories, monkeypatch):
    monkeypatch.setattr("training.fitting.MIN_INDEXED_ITEM_COUNT", 1000)
    pipeline = fit_and_reload(make_dataset(histories), "bpr", epochs=2)
    assert pipeline.scorer.index.is_usable
    batch = make_histories(*histories[:200])
    seen_pairs = pipeline.get_seen_mask(batch, "exclude")
    all_items = np.arange(ITEM_COUNT)
    unavailable_sets = [all_items[:0], all_items[::3], all_items[all_items % 200 > 0]]
    approximate_lists = [
        pipeline.recommend_items(batch, 20, seen_pairs, unavailable).items
        for unavailable in unavailable_sets
    ]
    pipeline.scorer.index.tables.clear()
    for unavailable, items in zip(unavailable_sets, approximate_lists, strict=True):
        exact_items = pipeline.recommend_items(batch, 20, seen_pairs, unavailable).items
        assert make_histories(*exact_items).contains_items(items).mean() >= 0.98
        assert not (np.isin(items, [-1, *unavailable]) | batch.contains_items(items)).any()


@pytest.mark.slow
def test_two_stage_model_learns_with_reduced_rows_and_a_partial_svd(histories, monkeypatch):
    monkeypatch.setattr("models.ops.item_tables._MAX_ENTRY_COUNT", 100_000)
    monkeypatch.setattr("models.two_stage.signals.embeddings._MAX_FACTORISED_ITEM_COUNT", 2000)
    monkeypatch.setattr("models.two_stage.model._MAX_COMPARED_ITEM_COUNT", 2000)
    crawler_history = list(range(ITEM_COUNT))
    data = make_dataset([*([0, *history] for history in histories), crawler_history])
    pipeline = fit_and_reload(data, "blend", epochs=2)
    row_offsets, _, _ = pipeline.scorer.signals["links"].table
    assert np.median(np.diff(row_offsets)) <= 17

    clusters = np.arange(1, CLUSTER_COUNT)[:, None]
    batch = make_histories(*histories[1:CLUSTER_COUNT])
    lists = pipeline.recommend_items(batch, 10, pipeline.get_seen_mask(batch, "exclude"))
    assert (lists.items // CLUSTER_SIZE == clusters).mean() > 0.85
    anchors = make_histories(*(clusters * CLUSTER_SIZE))
    similar = pipeline.find_similar_items(anchors, 10, NO_PAIRS)
    assert (similar.items // CLUSTER_SIZE == clusters).mean() > 0.85

    anchor_pairs = anchors.row, anchors.item
    odd_items = np.arange(1, ITEM_COUNT, 2)
    for mode in ("alike", "together"):
        items = pipeline.find_similar_items(anchors, 1500, anchor_pairs, odd_items, mode).items
        assert not (items % 2 | anchors.contains_items(items)).any()
        assert {len(set(row)) for row in items} == {1500}
        assert (items[:, :5] // CLUSTER_SIZE == clusters).mean() > 0.7


@pytest.mark.parametrize("model", [name for name in MODELS if name not in ("popular", "item-knn")])
def test_model_that_exceeds_free_memory_is_rejected_before_training(histories, monkeypatch, model):
    monkeypatch.setattr("training.fit.memory._get_free_bytes", lambda _: 10**6)
    data = make_dataset(histories)
    data = replace(data, rating=1.0 + data.item % 5)
    progress_reports = []
    fitter = Fitter(
        MODELS[model].tasks[0],
        TrainingSpec(model=model),
        CPU,
        0,
        lambda *report: progress_reports.append(report),
    )
    message = rf"{model} needs at least [\d.]+ GB .* is free"
    with pytest.raises(InvalidTrainingRequestError, match=message):
        fitter.fit_pipeline(data)
    assert not progress_reports


def test_log_that_exceeds_free_memory_is_rejected_before_loading(tmp_path, monkeypatch):
    monkeypatch.setattr("training.fit.memory._get_free_bytes", lambda _: 8 * 10**9)
    monkeypatch.setattr("training.loading.get_log_position", lambda _: (10**8, 10**8))
    message = r"reading the log needs at least 19\.2 GB"
    with pytest.raises(InvalidTrainingRequestError, match=message):
        load_dataset(open_database(f"sqlite:///{tmp_path}/log.db"))


def test_step_count_is_capped_unless_batch_size_is_explicit():
    default = TrainingSpec(model="bpr").build_config("recommend")
    explicit = TrainingSpec(model="bpr", set={"batch_size": 1000}).build_config("recommend")
    example_counts = (3, 1000, 10**6, 10**7, 10**8)
    assert [default.compute_step_count(count) for count in example_counts] == [3, 8, 62, 80, 80]
    assert explicit.compute_step_count(10**7) == 10**4
