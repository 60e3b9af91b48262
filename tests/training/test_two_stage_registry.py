"""A new signal or candidate source needs only its class and one registry entry."""

import json

import numpy as np
import pytest
import torch

from engine.serialization import deserialize_pipeline, serialize_pipeline
from models.cost import FitCost
from models.errors import TrainingSpecError
from models.ops.item_tables import NO_INDICES, select_first_items
from models.ops.topk import Exclusions
from models.two_stage.model import TwoStageConfig, TwoStageModel
from models.two_stage.registry import SIGNALS, SOURCES
from models.two_stage.retrieval import CandidateSource, ItemToItemSource
from models.two_stage.signals.base import Signal
from models.two_stage.signals.context import DataProfile
from tests.support.synthetic_data import make_dataset, make_histories
from tests.training.test_two_stage import (
    fit_model,
    get_verdicts,
    make_ring_dataset,
    recommend_unseen,
)
from training.two_stage.examples import sample_negatives

NO_EXCLUSIONS = Exclusions((NO_INDICES, NO_INDICES), NO_INDICES)


class ConstantSignal(Signal):
    name = "constant"
    fit_cost = FitCost()
    request_microseconds = 1
    feature_names = ("zero",)

    def fit_tables(self, matrices, rng):
        pass

    def compute_features(self, context, candidates):
        return np.zeros((1, *candidates.shape), np.float32)


class ItemSumSignal(Signal):
    """Learns a session's third item from the sum of its first two, which no other signal can."""

    name = "item-sum"
    fit_cost = FitCost()
    request_microseconds = 1
    feature_names = ("is_successor",)

    def fit_tables(self, matrices, rng):
        items, is_valid = matrices.positives.to_padded_matrix()
        first, second, third = items[is_valid.all(1)].T
        self.tables["successors"] = np.zeros(50, np.int64)
        self.tables["successors"][(first + second) % 50] = third

    def compute_features(self, context, candidates):
        sums = np.bincount(context.events.row, context.events.item, len(candidates)).astype(int)
        successors = self.tables["successors"][sums % 50]
        return (candidates == successors[:, None]).astype(np.float32)[None]


class RareItemSource(CandidateSource):
    name = "rare"
    quota = 8

    def fit_tables(self, matrices, rng):
        self.tables["order"] = np.argsort(matrices.item_degrees, kind="stable")

    def retrieve_items(self, context, k, exclusions, state):
        return select_first_items(self.tables["order"], len(context.events), k, exclusions)


class PartialRareItemSource(RareItemSource):
    """Uses three columns of its quota in the first row, and none in the others."""

    def retrieve_items(self, context, k, exclusions, state):
        items = super().retrieve_items(context, k, exclusions, state)
        items[0, 3:] = -1
        items[1:] = -1
        return items


class NeighbourSource(ItemToItemSource):
    name = "neighbours"
    quota = 16
    signal_name = "neighbours"


def store_and_reload(pipeline, directory):
    """Return `pipeline` after a round trip through JSON and memory-mapped array files."""
    manifest, item_ids, arrays = serialize_pipeline(pipeline, "blend")
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array, allow_pickle=False)
    arrays = {path.stem: np.load(path, mmap_mode="c") for path in directory.glob("*.npy")}
    serialized = json.loads(json.dumps(manifest)), item_ids, arrays
    return deserialize_pipeline(serialized, torch.device("cpu"))


def retrieve_candidates(pipeline, histories, k):
    model = pipeline.scorer
    return model.retrieve_candidates(model.build_context(histories), k, NO_EXCLUSIONS)


def test_registered_signal_is_trained_selected_stored_and_served(monkeypatch, tmp_path):
    monkeypatch.setitem(SIGNALS, ConstantSignal.name, ConstantSignal)
    monkeypatch.setitem(SIGNALS, ItemSumSignal.name, ItemSumSignal)
    pairs = np.random.default_rng(0).integers(100, size=(3000, 2))
    sessions = [[first, second, 100 + (first + second) % 50] for first, second in pairs]
    pipeline, holdout = fit_model(make_dataset(sessions), "session", budget=2.5, pool=400)
    verdicts = get_verdicts(holdout)
    assert (verdicts["constant"], verdicts["item-sum"]) == ("dropped", "kept")

    reloaded = store_and_reload(pipeline, tmp_path)
    assert "item-sum.is_successor" in reloaded.scorer.feature_names
    assert "constant" not in reloaded.scorer.signals
    histories = make_histories([3, 4], [40, 71], [98, 1])
    assert recommend_unseen(reloaded, histories, 1).items.tolist() == [[107], [111], [149]]


def test_registered_source_is_trained_stored_and_served(monkeypatch, tmp_path):
    data = make_ring_dataset(600)
    histories = make_histories([5, 6, 7], [205, 206])
    old_pipeline, _ = fit_model(data, epochs=1, budget=1, pool=64)
    monkeypatch.setitem(SOURCES, RareItemSource.name, RareItemSource)
    pipeline, _ = fit_model(data, epochs=1, budget=1, pool=64)

    reloaded = store_and_reload(pipeline, tmp_path)
    rare_items = np.argsort(np.bincount(data.item), kind="stable")[:8]
    candidates = retrieve_candidates(reloaded, histories, 400)
    assert (candidates[:, 56:64] == rare_items).all()
    assert (np.sort(candidates) == np.arange(400)).all()
    lists = recommend_unseen(reloaded, histories, 64)
    assert all(set(rare_items) <= set(items) for items in lists.items)
    assert lists.scores.tolist() == recommend_unseen(pipeline, histories, 64).scores.tolist()

    # A version that was stored before the registration does not acquire the source.
    (old_directory := tmp_path / "old").mkdir()
    old_lists = recommend_unseen(store_and_reload(old_pipeline, old_directory), histories, 64)
    assert not any(set(rare_items) <= set(items) for items in old_lists.items)


def test_first_source_fills_an_unused_quota(monkeypatch):
    monkeypatch.setitem(SOURCES, PartialRareItemSource.name, PartialRareItemSource)
    pipeline, _ = fit_model(make_ring_dataset(600), epochs=1, budget=1, pool=64)
    histories = make_histories([5, 6, 7], [205, 206])
    candidates = retrieve_candidates(pipeline, histories, 400)
    assert (np.sort(candidates) == np.arange(400)).all()
    assert (candidates[0, 56:59] == pipeline.scorer.sources[1].tables["order"][:3]).all()
    assert np.isfinite(recommend_unseen(pipeline, histories, 100).scores).all()


def test_source_is_used_only_with_the_signal_that_it_reads(monkeypatch):
    monkeypatch.setitem(SOURCES, NeighbourSource.name, NeighbourSource)
    config = TwoStageConfig()
    without_signal = config.select_components(DataProfile(), ["links"])
    with_signal = config.select_components(DataProfile(), ["links", "neighbours"])
    assert without_signal.source_names == ("item-to-item",)
    assert with_signal.source_names == ("item-to-item", "neighbours")


def test_quotas_that_exceed_the_candidate_count_are_rejected(monkeypatch):
    monkeypatch.setitem(SOURCES, RareItemSource.name, RareItemSource)
    monkeypatch.setattr(RareItemSource, "quota", 64)
    with pytest.raises(TrainingSpecError, match="setting pool: 64 must exceed 64"):
        TwoStageConfig(candidate_count=64).select_components(DataProfile(), ["links"])


def test_signal_with_undeclared_features_is_rejected(monkeypatch):
    monkeypatch.setitem(SIGNALS, ConstantSignal.name, ConstantSignal)
    monkeypatch.setattr(ConstantSignal, "feature_names", ("zero", "missing"))
    with pytest.raises(ValueError, match=r"feature_names declare .*constant\.missing"):
        fit_model(make_ring_dataset(100), epochs=1, budget=1)


def test_item_updates_reach_signals_and_sources(monkeypatch):
    updated_names = []
    for base in (Signal, CandidateSource):
        monkeypatch.setattr(base, "update_items", lambda self, *_: updated_names.append(self.name))
    TwoStageModel(TwoStageConfig()).update_items(np.array([0]), np.zeros((1, 0), np.int64))
    assert updated_names == ["links", "facts", "spectrum", "item-to-item"]


def test_negatives_are_stratified_by_the_merged_order():
    rng = np.random.default_rng(0)
    candidates = np.array([rng.permutation(200)[:64] for _ in range(50)])
    exclusions = NO_EXCLUSIONS._replace(pairs=(np.arange(50), np.full(50, 200)))
    negatives = sample_negatives(candidates, 210, exclusions, rng)
    assert (negatives[:, :20] == candidates[:, :20]).all()
    for row_negatives, row_candidates in zip(negatives, candidates, strict=True):
        assert len(set(row_negatives[20:48]) & set(row_candidates[20:])) == 28
        assert not set(row_negatives[48:]) & {200, *row_candidates}
