"""Routing, availability and the seen policy, for queries with ids and with indices."""

from dataclasses import replace

import numpy as np
import pytest

from domain.attribute_encoder import AttributeEncoder
from domain.items import Item, get_product_id
from engine.catalogue.catalogue import Catalogue
from engine.pipeline import Pipeline
from engine.queries import Query
from engine.recommender import Recommender
from models.base.scorer import Config, Scorer
from models.baselines.popular import PopularityModel
from tests.support.synthetic_data import make_histories

ITEM_IDS = ["milk", "film", "mug", "tea", "a,b"]


class NextItemScorer(Scorer):
    """Ranks first the item after the last positive, and then the others by index."""

    def initialise_state(self, data, rng):
        self.restore_arrays({"item_vectors": np.eye(len(ITEM_IDS), dtype=np.float32)})

    def encode_histories(self, histories):
        return self.item_vectors[(histories.item[histories.offsets[1:] - 1] + 1) % len(ITEM_IDS)]


def build_popularity_model(*scores):
    model = PopularityModel(Config())
    model.restore_arrays({"item_vectors": np.array([scores], dtype=np.float32)})
    return model


@pytest.fixture
def pipeline():
    scorer = NextItemScorer(Config())
    scorer.initialise_state(None, None)
    is_repeatable = np.array(ITEM_IDS) == "milk"
    popularity_model = build_popularity_model(1, 2, 3, 4, 5)
    return Pipeline(scorer, popularity_model, ITEM_IDS, np.array([1]), is_repeatable)


@pytest.fixture
def recommender(pipeline):
    session_pipeline = replace(pipeline, is_repeatable=np.ones(len(ITEM_IDS), bool))
    return Recommender("v", {"recommend": pipeline, "session": session_pipeline})


@pytest.fixture
def cold_start_recommender(pipeline):
    """Its cold-start pipeline knows one more item, "hat", and always ranks that first."""
    model = build_popularity_model(1, 2, 3, 4, 5, 6)
    cold_start = Pipeline(model, model, [*ITEM_IDS, "hat"], np.array([1]), np.zeros(6, bool))
    cold_start.user_encoder = AttributeEncoder.from_rows([{"city": "Oslo"}] * 2)
    return Recommender("v", {"recommend": pipeline, "newcomers": cold_start})


def make_event(item_id, type_="view", rating=None, quantity=None):
    return (item_id, type_, rating, quantity, None, None, None)


def run_query(recommender, kind="recommend", **fields):
    (result,) = recommender.run_queries([Query(kind, 10, **fields)])
    return [item_id for item_id, _ in result.items], result.source


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ("include", ["mug", "milk", "film", "tea", "a,b"]),
        ("auto", ["mug", "milk", "tea", "a,b"]),
        ("exclude", ["mug", "tea", "a,b"]),
    ],
)
def test_seen_policy_is_the_same_for_ids_and_indices(recommender, seen, expected):
    history = [make_event("milk"), make_event("film")]
    assert run_query(recommender, seen=seen, history=history) == (expected, "model")
    (items,) = recommender.recommend_indices("recommend", make_histories([0, 1]), 10, seen).items
    assert [ITEM_IDS[item] for item in items if item >= 0] == expected


@pytest.mark.parametrize(
    "negative",
    [
        make_event("milk", rating=2),
        make_event("milk", "rating", rating=0),
        make_event("milk", "purchase", quantity=-1),
        make_event("milk", "return"),
        make_event("milk", "dislike"),
        make_event("milk", "remove_from_cart"),
    ],
)
def test_negative_feedback_counts_as_seen_and_cancels_a_positive(recommender, negative):
    expected = (["a,b", "tea", "mug", "film"], "popular")
    assert run_query(recommender, history=[negative]) == expected
    assert run_query(recommender, history=[make_event("milk"), negative]) == expected
    assert run_query(recommender, history=[negative, make_event("milk")])[1] == "model"


def test_purchase_rated_zero_is_unrated(recommender):
    assert run_query(recommender, history=[make_event("tea", "purchase", rating=0)])[1] == "model"


def test_impression_is_neither_positive_nor_seen(recommender):
    history = [make_event("tea", "impression")]
    assert run_query(recommender, seen="exclude", history=history) == (ITEM_IDS[::-1], "popular")


def test_exclude_removes_items_and_ignores_unknown_ids(recommender):
    item_ids, _ = run_query(recommender, exclude=["a,b", "tea", "mug", "unknown"])
    assert item_ids == ["film", "milk"]


def test_session_excludes_items_that_its_user_saw_only_earlier(recommender):
    history = [make_event("film"), make_event("mug")]
    session = [make_event("mug")]
    item_ids, _ = run_query(recommender, "session", history=history, context_events=session)
    assert item_ids == ["tea", "milk", "mug", "a,b"]


def test_session_without_known_positives_falls_back_to_its_user(recommender):
    session = [make_event("new"), make_event("new")]
    query = Query("session", 1, history=[make_event("film")], context_events=session)
    (result,) = recommender.run_queries([query])
    assert (result.items, result.source, result.unknown_items) == ([("mug", 1.0)], "model", ["new"])


def test_mixed_batch_preserves_query_order(recommender):
    queries = [
        Query("session", 2, "include", context_events=[make_event("mug")]),
        Query("recommend", 1),
        Query("similar", 3, context_events=[make_event("milk")]),
        Query("recommend", 4, exclude=["mug"], history=[make_event("film")]),
    ]
    results = recommender.run_queries(queries)
    assert results == [recommender.run_queries([query])[0] for query in queries]
    assert [len(result.items) for result in results] == [2, 1, 3, 3]


def test_similar_items_falls_back_to_popularity_without_positive_feedback(recommender, pipeline):
    pipeline.popularity_model.item_vectors[0, 1] = 0
    _, source = run_query(recommender, "similar", context_events=[make_event("film")])
    assert source == "popular"
    item_ids, _ = run_query(recommender, "similar", context_events=[make_event("milk")])
    assert item_ids == ["mug", "tea", "a,b", "film"]


def test_cold_users_are_routed_the_same_for_ids_and_indices(cold_start_recommender):
    oslo = {"city": "Oslo"}
    queries = [
        Query("recommend", 1, attributes=oslo),
        Query("recommend", 1, attributes=oslo, history=[make_event("milk")]),
        Query("recommend", 1, attributes={"city": "Lima"}),
    ]
    results = cold_start_recommender.run_queries(queries)
    assert [result.items[0][0] for result in results] == ["hat", "film", "a,b"]
    histories = make_histories([], [0], [], encoded_attributes=np.array([[1], [1], [0]]))
    lists = cold_start_recommender.recommend_indices("recommend", histories, 1)
    assert lists.items.tolist() == [[5], [1], [4]]


def test_cold_candidates_are_routed_the_same_for_ids_and_indices(cold_start_recommender):
    for candidate, expected in (("hat", ["hat", "film"]), ("unknown", ["film", "unknown"])):
        fields = {
            "history": [make_event("milk")],
            "context_events": [make_event("film"), make_event(candidate)],
        }
        assert run_query(cold_start_recommender, "rank", **fields)[0] == expected
    candidates = make_histories([1, 5], [1, 6])
    lists = cold_start_recommender.rank_indices(make_histories([0], [0]), candidates)
    assert lists.items.tolist() == [[5, 1], [1, 6]]


def test_unavailable_item_is_excluded_for_ids_and_indices(pipeline):
    catalogue = Catalogue()
    recommender = Recommender("v", {"recommend": pipeline}, catalogue)
    catalogue.update_items([Item("a,b", is_available=False)])
    lists = recommender.recommend_indices("recommend", make_histories([]), 5)
    assert lists.items.tolist() == [[3, 2, 1, 0, -1]]
    assert run_query(recommender)[0] == ["tea", "mug", "film", "milk"]


def test_group_is_available_without_a_catalogue(pipeline):
    pipeline.item_ids = [*ITEM_IDS[:-1], get_product_id("small", "shirt")]
    recommender = Recommender.from_pipeline(pipeline)
    assert recommender.recommend_indices("recommend", make_histories([]), 1).items.tolist() == [[4]]
