"""From a file of counts, signed ratings or order lines to the lists that are served."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from app.admin.feedback_summary import summarize_feedback
from domain.feedback import NEGATIVE, POSITIVE, build_view_event, interpret_event
from engine.queries import Query, build_user_histories
from engine.recommender import Recommender
from engine.serialization import deserialize_pipeline, serialize_pipeline
from models.training_spec import plan_training
from storage.repositories import histories
from storage.repositories.users import read_user_profiles
from training.fitting import Fitter, ignore_progress
from training.loading import load_dataset

SAMPLES = Path(__file__).with_name("feedback_samples")
START_TIME = 1_700_000_000
DAY = 86_400
CPU = torch.device("cpu")


def import_sample(create_log, name, column="rating"):
    _, *rows = (SAMPLES / f"{name}.csv").read_text().splitlines()
    return create_log(f"user_id,item_id,{column}", *rows)


def train_recommender(database, model="item-knn", task="recommend"):
    """Fit `model` and return a recommender of the pipeline after a serialization round trip."""
    spec = plan_training(model, None, {}, {})[task]
    pipeline, _ = Fitter(task, spec, CPU, 0, ignore_progress).fit_pipeline(load_dataset(database))
    manifest, item_ids, arrays = serialize_pipeline(pipeline, spec.get_model_name(task))
    stored = deserialize_pipeline((json.loads(json.dumps(manifest)), item_ids, arrays), CPU)
    return Recommender("v", {task: stored})


def build_query(database, user_id, kind="recommend", **fields):
    user = read_user_profiles(database, [user_id])[user_id]
    return Query(kind, 5, user_key=user.key, history=user.history, **fields)


def get_item_ids(recommender, query):
    return [item_id for item_id, _ in recommender.run_queries([query])[0].items]


@pytest.mark.parametrize(
    ("name", "column", "user_id"),
    [
        ("play-counts", "rating", "fan"),
        ("play-counts", "plays", "fan"),
        ("play-counts", "weight", "fan"),
        ("signed-unit", "rating", "mild"),
        ("signed-strength", "rating", "pos"),
        ("signed-strength", "weight", "pos"),
        ("zero-unrated", "rating", "reader"),
    ],
)
def test_sample_user_gets_a_personal_list_of_their_genre(create_log, name, column, user_id):
    database = import_sample(create_log, name, column)
    (result,) = train_recommender(database).run_queries([build_query(database, user_id)])
    assert result.source == "model"
    assert [item_id[:2] for item_id, _ in result.items] == ["g1"] * 5


@pytest.mark.parametrize("column", ["rating", "plays", "weight"])
def test_counts_are_the_same_confidence_in_training_and_serving(create_log, column):
    database = import_sample(create_log, "play-counts", column)
    dataset = load_dataset(database)
    query = build_query(database, "super")
    assert (dataset.strength == POSITIVE).all()
    assert np.isnan(dataset.rating).all()
    served = build_user_histories(train_recommender(database).get_view("recommend"), [query])
    trained = dataset.group_by_user().select_rows(served.user)
    assert served.confidence.tolist() == trained.confidence.tolist() == [3, 0.25]
    assert served.apply_type_weights(np.full(len(dataset.type_names), 2)).strength.tolist() == [
        6,
        0.5,
    ]


@pytest.mark.parametrize("column", ["rating", "weight"])
def test_negative_strength_is_a_dislike(create_log, column):
    database = import_sample(create_log, "signed-strength", column)
    view = train_recommender(database).get_view("recommend")
    assert build_user_histories(view, [build_query(database, "neg")]).strength.tolist() == [
        NEGATIVE,
        POSITIVE,
    ]


def test_weight_of_an_order_line_is_no_count(create_log):
    database = create_log("user,item,quantity,weight", "u,a,1,0.5", "u,b,1,2")
    assert next(histories.stream_columns(database, ["value"])) == {"value": (None, None)}


def test_text_column_named_weight_is_no_count(create_log):
    database = create_log("user,item,weight", "u,a,2 kg")
    assert next(histories.stream_columns(database, ["value"])) == {"value": (None,)}


def test_signed_predictions_are_accepted_from_half_the_scale(create_log):
    recommender = train_recommender(
        import_sample(create_log, "signed-strength"), "bayes-mf", "predict"
    )
    assert recommender.pipelines["predict"].scorer.positive_threshold == 1.5


def predict_ratings(database, user_id):
    recommender = train_recommender(database, "bayes-mf", "predict")
    context_events = [*map(build_view_event, recommender.pipelines["predict"].item_ids)]
    (result,) = recommender.run_queries(
        [build_query(database, user_id, "predict", context_events=context_events)]
    )
    return np.array([rating for _, rating in result.items])


def test_unrated_zeros_are_left_out_of_predictions(create_log):
    ratings = predict_ratings(import_sample(create_log, "zero-unrated"), "reader")
    assert 5 <= ratings.min() <= ratings.max() <= 10


@pytest.mark.parametrize("rating", [100, 9, -3])
def test_one_users_ratings_move_neither_the_scale_nor_the_range(create_log, rating):
    rows = [f"u{index // 5},i{index % 40},{1 + index % 5}" for index in range(200)]
    rows += [f"outlier,i{index},{rating}" for index in range(40)]
    dataset = load_dataset(create_log("user,item,rating", *rows))
    assert (dataset.rating_scale, np.nanmin(dataset.rating), np.nanmax(dataset.rating)) == (5, 1, 5)
    assert dataset.strength[:5].tolist() == [NEGATIVE, NEGATIVE, POSITIVE, POSITIVE, POSITIVE]


def test_cart_removal_keeps_a_staple_in_the_list(create_log):
    rows = [
        f"u{user},{item},purchase,{START_TIME + 7 * DAY * week}"
        for user in range(12)
        for week in range(43)
        for item in ("milk", f"other{(user + week) % 4}")
    ]
    end_time = START_TIME + 7 * DAY * 43
    rows += [f"u0,milk,cart,{end_time}", f"u0,milk,remove_from_cart,{end_time + 60}"]
    database = create_log("user,item,type,timestamp", *rows)
    dataset = load_dataset(database)
    assert dataset.group_by_user().get_positive_mask().sum() == len(rows) - 2
    assert "milk" in get_item_ids(train_recommender(database), build_query(database, "u0"))


@pytest.mark.parametrize("order_column", ["order_id", "unmapped"])
def test_zero_quantity_lines_are_not_purchases(create_log, order_column):
    rows = [
        f"u{user},{user},i{(user + offset) % 8},1,2.5" for user in range(20) for offset in range(3)
    ]
    rows += [f"u{user},{user},coupon,0,0" for user in range(20)]
    database = create_log(f"user,{order_column},item,quantity,price", *rows)
    item_ids = get_item_ids(train_recommender(database, "popular"), Query("recommend", 8))
    assert sorted(item_ids) == [f"i{index}" for index in range(8)]


def test_manifest_with_only_a_rating_scale_keeps_its_rules(create_log):
    pipeline = train_recommender(create_log("user,item", "u,a"), "popular").pipelines["recommend"]
    manifest, item_ids, arrays = serialize_pipeline(pipeline, "popular")
    manifest = {name: value for name, value in manifest.items() if name != "interpretation"}
    stored = deserialize_pipeline(
        ({**manifest, "rating_scale": 10.0}, item_ids, arrays), CPU
    ).interpretation
    assert interpret_event(stored, "rating", 0)[:2] == (NEGATIVE, 0)
    assert interpret_event(stored, "rating", 15)[:2] == (POSITIVE, 15)
    assert interpret_event(stored, "purchase", quantity=0, value=-1).strength == POSITIVE


def test_summary_of_a_large_log_uses_a_sample(create_log, monkeypatch):
    monkeypatch.setattr("app.admin.feedback_summary._SAMPLE_SIZE", 400)
    summary = summarize_feedback(import_sample(create_log, "play-counts"))
    assert summary.startswith("In a sample of 400 events: Ratings are read as counts")
