"""Retail logs: variants, orders, event types, trends and repeat purchases."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from app.batch.embeddings import export_embeddings
from benchmarks.repeats import compute_precisions
from benchmarks.synthetic_logs import ShopProfile, write_order_log
from domain.events import normalise_type_name
from domain.feedback import POSITIVE, Interpretation, get_type_weight, interpret_event
from domain.items import get_product_id
from engine.catalogue.catalogue import Catalogue
from engine.recommender import Recommender
from engine.serialization import deserialize_pipeline, serialize_pipeline
from models.training_spec import plan_training
from storage.model_store.store import ModelStore
from storage.repositories.catalogue import read_all_items, upsert_items
from tests.support.synthetic_data import make_histories
from training.evaluation.cases import build_point_in_time_cases
from training.evaluation.tasks import split_holdout
from training.fit.errors import InvalidTrainingRequestError
from training.fit.pipeline_builder import find_repeatable_items
from training.fitting import Fitter, ignore_progress
from training.loading import load_dataset

pytestmark = pytest.mark.slow

START_TIME = 1_700_000_000
DAY = 86_400
SHIRT = get_product_id("", "shirt")


def fit_pipeline(data, model="popular", task="recommend", **settings):
    spec = plan_training(model, None, settings, {})[task]
    pipeline, _ = Fitter(task, spec, torch.device("cpu"), 0, ignore_progress).fit_pipeline(data)
    return deserialize_pipeline(
        serialize_pipeline(pipeline, spec.get_model_name(task)), torch.device("cpu")
    )


def recommend_item_ids(pipeline, *history, k=1):
    """Return the top `k` item ids for a `history` of (item id, event type, day) tuples."""
    histories = replace(
        make_histories([pipeline.item_index[item] for item, _, _ in history]),
        type=np.array([pipeline.type_index[type_] for _, type_, _ in history], int),
        time=np.array([(START_TIME + day * DAY) * 10**6 for _, _, day in history], int),
    )
    lists = pipeline.recommend_items(histories, k, pipeline.get_seen_mask(histories, "auto"))
    return [pipeline.item_ids[item] for item in lists.items[0]]


def find_bought_together(pipeline, *cart, k=1):
    anchors = make_histories([pipeline.item_index[item] for item in cart])
    lists = pipeline.find_similar_items(
        anchors, k, pipeline.get_seen_mask(anchors, "exclude"), mode="together"
    )
    return [pipeline.item_ids[item] for item in lists.items[0]]


def test_variants_form_one_product_that_is_available_while_any_variant_is(create_log):
    database = create_log("user,item", "u,small", "v,large", "v,mug", "w,small")
    sizes = [
        {"item_id": "small", "group_id": "shirt", "available": False},
        {"item_id": "large", "group_id": "shirt", "attributes": {"cloth": "linen"}},
        {"item_id": "mug", "attributes": {"cloth": "linen"}},
    ]
    upsert_items(database, sizes)
    data = load_dataset(database)
    assert (data.item_ids, data.item.tolist()) == ([SHIRT, "mug"], [0, 0, 1, 0])
    assert data.item_attributes[0].tolist() == data.item_attributes[1].tolist() != []
    assert load_dataset(create_log("user,item", "x,large"), reference=data).item_ids == [SHIRT]

    catalogue = Catalogue()
    catalogue.update_items(read_all_items(database))
    recommender = Recommender(None, {"recommend": fit_pipeline(data)}, catalogue)
    assert recommender.recommend_indices("recommend", make_histories([]), 2).items.tolist() == [
        [0, 1]
    ]
    upsert_items(database, [{"item_id": "large", "available": False}])
    catalogue.update_items(read_all_items(database))
    assert recommender.recommend_indices("recommend", make_histories([]), 2).items.tolist() == [
        [1, -1]
    ]


def test_order_is_one_session_without_timestamps_and_across_a_timeout(create_log):
    data = load_dataset(
        create_log("user,item,order_id", "u,a,1", "u,b,2", "u,c,1", "v,d,1", "u,e,")
    )
    assert data.session.tolist() == [0, 1, 0, 2, 3]
    rows = [
        f"u,a,1,{START_TIME}",
        f"u,b,2,{START_TIME + 60}",
        f"u,c,1,{START_TIME + DAY}",
        f"u,d,3,{START_TIME + 2 * DAY}",
    ]
    data = load_dataset(create_log("user,item,order_id,timestamp", *rows))
    assert data.session.tolist() == [0, 0, 0, 1]
    assert data.basket[0] == data.basket[2] != data.basket[1]


@pytest.mark.parametrize("basket", ["order_id", "session_id", "user_id"])
def test_bought_together_ignores_popular_items_and_large_baskets(create_log, basket):
    rng = np.random.default_rng(0)
    baskets = [["bag", f"x{rng.integers(30)}"] for _ in range(300)]
    baskets += [["bag", "torch", "battery" if index % 2 else f"x{index}"] for index in range(20)]
    baskets += [["bag", "pen", "ink"]] * 5 + [
        ["torch", *(f"y{index}" for index in range(150))]
    ] * 15
    # With orders or sessions, each user's whole history holds nearly every item.
    user = "" if basket == "user_id" else ",user_id"
    rows = [
        f"{index},{item_id}" + (user and f",u{index % 3}")
        for index, items in enumerate(baskets)
        for item_id in items
    ]
    pipeline = fit_pipeline(load_dataset(create_log(f"{basket},item{user}", *rows)))
    assert find_bought_together(pipeline, "torch") == ["battery"]
    assert set(find_bought_together(pipeline, "torch", "pen", k=2)) == {"battery", "ink"}


def test_bought_together_ranks_purchases_above_views(create_log):
    sessions = [("view", "substitute")] * 30 + [("purchase", "battery")] * 6
    rows = [
        f"{index},{item_id},{type_}"
        for index, (type_, item) in enumerate(sessions)
        for item_id in ("torch", item)
    ]
    rows += [f"s{index},x{index % 9},{('view', 'purchase')[index % 2]}" for index in range(200)]
    pipeline = fit_pipeline(load_dataset(create_log("session,item,type", *rows)))
    assert find_bought_together(pipeline, "torch", k=2) == ["battery", "substitute"]


def test_guest_orders_train_both_recommend_and_bought_together(create_log):
    pairs = [(f"a{index % 8}", f"b{index % 8}") for index in range(80)]
    rows = [
        f",{index},{index},{item},{START_TIME + index * DAY}"
        for index, pair in enumerate(pairs)
        for item in pair
    ]
    rows += [f"u{index},,c{index},x{index % 5},{START_TIME + index * DAY}" for index in range(80)]
    pipeline = fit_pipeline(
        load_dataset(create_log("user,session,order_id,item,timestamp", *rows)), "auto"
    )
    assert (
        find_bought_together(pipeline, "a3")
        == recommend_item_ids(pipeline, ("a3", "purchase", 80))
        == ["b3"]
    )


def test_bought_together_returns_items_without_positive_feedback(create_log):
    pipeline = fit_pipeline(
        load_dataset(create_log("user,item,type", "u,a,refund", "u,b,impression"))
    )
    assert find_bought_together(pipeline, "a") == ["b"]


def test_each_variant_is_exported_with_its_group_vector(create_log, run_training, tmp_path):
    database = create_log("user,item", "u,small", "u,mug", "v,large", "v,pen", "w,small")
    upsert_items(
        database, [{"item_id": size, "group_id": "shirt"} for size in ("small", "large", "xl")]
    )
    run_training(database, "bpr", {"epochs": 1})
    list(export_embeddings(database, ModelStore(tmp_path / "m"), None, tmp_path))
    ids = json.loads((tmp_path / "bpr/item_ids.json").read_text())
    vectors = dict(zip(ids, np.load(tmp_path / "bpr/items.npy").tolist(), strict=True))
    assert vectors.keys() == {"small", "large", "xl", "mug", "pen"}
    assert vectors["small"] == vectors["large"] == vectors["xl"] != vectors["mug"]
    assert json.loads((tmp_path / "bpr/user_ids.json").read_text()) == ["u", "v", "w"]


def test_type_weights_ignore_spelling():
    weights = {"view_item": 1, "read": 1, "AddToCart": 3, "Add To Cart": 3, "buy": 5, "other": 1}
    assert {name: get_type_weight(normalise_type_name(name), {}) for name in weights} == weights
    assert [
        get_type_weight(name, {"purchase": 9, "buy": 7}) for name in ("transaction", "buy")
    ] == [9, 7]
    for name in ("Refund", "RemoveFromCart", "view_item_list", "Order Cancelled", "canceled"):
        assert interpret_event(Interpretation(), normalise_type_name(name)).strength < POSITIVE


def test_type_weights_change_popularity_and_unknown_type_is_rejected(create_log):
    rows = [f"u{index},poster,view_item" for index in range(12)] + [
        f"u{index},mug,buy" for index in range(5)
    ]
    data = load_dataset(create_log("user,item,type", *rows))
    assert recommend_item_ids(fit_pipeline(data)) == ["mug"]
    assert recommend_item_ids(fit_pipeline(data, weights="purchase:2")) == ["poster"]
    with pytest.raises(InvalidTrainingRequestError, match="'purchse'; the log has view_item, buy"):
        fit_pipeline(data, weights="purchse:2")


@pytest.mark.parametrize("types", [["view"], ["view", "purchase"]])
@pytest.mark.parametrize(
    ("settings", "dominant_type"),
    [({}, "purchase"), ({"weights": "view:9"}, "view"), ({"weights": "purchase:0"}, "view")],
)
def test_event_with_higher_type_weight_dominates_the_list(
    create_log, types, settings, dominant_type
):
    rng = np.random.default_rng(0)
    rows = [
        f"u{user},{'abcdef'[user % 6]}{item},{rng.choice(types)}"
        for user in range(400)
        for item in rng.permutation(10)[:6]
    ]
    pipeline = fit_pipeline(
        load_dataset(create_log("user,item,type", *rows)), "auto", budget=2, **settings
    )
    for viewed, bought in ("ab", "ba", "cd", "dc"):
        items = recommend_item_ids(
            pipeline, (f"{viewed}1", "view", 0), (f"{bought}1", "purchase", 0), k=3
        )
        assert {item[0] for item in items} == {viewed if dominant_type == "view" else bought}


def test_popularity_follows_trend_and_bounds_one_users_influence(create_log):
    rows = [f"u{index},classic,{START_TIME + index * DAY // 2}" for index in range(300)]
    rows += [f"v{index},novelty,{START_TIME + (200 + index % 7) * DAY}" for index in range(40)]
    rows += [f"robot,spam,{START_TIME + (206 + index) * DAY}" for index in range(900)]
    pipeline = fit_pipeline(load_dataset(create_log("user,item,timestamp", *rows)))
    assert recommend_item_ids(pipeline, k=3) == ["novelty", "classic", "spam"]


def test_one_time_customers_do_not_lower_the_repeat_rate(create_log):
    rows = [f"u{index},{item},{START_TIME}" for index in range(400) for item in ("soap", "dish")]
    rows += [f"u{index},soap,{START_TIME + 40 * DAY}" for index in range(12)]
    rows += [f"u{index},towel,{START_TIME + 40 * DAY}" for index in range(12, 30)]
    data = load_dataset(create_log("user,item,timestamp", *rows))
    assert find_repeatable_items(data, "recommend")[:2].tolist() == [True, False]


@pytest.mark.parametrize("jitter", [1, 8])
def test_monthly_item_ranks_first_only_when_due(create_log, jitter):
    rng = np.random.default_rng(0)
    rows = []
    for user in range(150):
        days = rng.integers(30) + np.cumsum(rng.integers(30 - jitter, 31 + jitter, 12)) - 30
        bought = [(f"coffee{user % 5}", day) for day in days[days <= 240]]
        bought += [(f"x{rng.integers(200)}", rng.integers(241)) for _ in range(8)]
        rows += [f"u{user},{item},purchase,{START_TIME + day * DAY}" for item, day in bought]
    pipeline = fit_pipeline(
        load_dataset(create_log("user,item,type,timestamp", *rows)), "auto", budget=3
    )

    def make_monthly_purchases(last_day):
        return [("coffee1", "purchase", day) for day in range(last_day - 120, last_day + 1, 30)]

    assert "coffee1" not in recommend_item_ids(pipeline, *make_monthly_purchases(239), k=5)
    assert recommend_item_ids(pipeline, *make_monthly_purchases(211)) == ["coffee1"]
    assert recommend_item_ids(pipeline, *make_monthly_purchases(211), ("coffee1", "view", 240)) == [
        "coffee1"
    ]


def test_repurchase_after_refund_restores_earlier_purchases():
    histories = replace(make_histories([0, 0, 0, 1, 1, 1]), strength=np.array([1, -1, 1, 1, -1, 0]))
    assert histories.select_positives().item.tolist() == [0, 0]


def test_point_in_time_case_never_ends_inside_an_order(create_log):
    rows = [f"u,{item},{START_TIME + index // 3 * DAY}" for index, item in enumerate("abcdefghi")]
    data = load_dataset(
        create_log(
            "user,item,timestamp", *rows, f"v,a,{START_TIME + DAY}", f"v,b,{START_TIME + DAY}"
        )
    )
    is_first_order = data.time == data.time[0]
    cases = build_point_in_time_cases(
        data.select_events(is_first_order), data.select_events(~is_first_order), 8
    )
    assert cases.histories.lengths[cases.targets.lengths > 0].tolist() == [3, 6]


def test_baselines_are_buy_again_and_recent_popularity(create_log):
    old_rows = [f"o{index},old,{START_TIME}" for index in range(9)] + [
        f"u,{item_id},{START_TIME + index}" for index, item_id in enumerate("aabc")
    ]
    new_rows = [f"n{index},new,{START_TIME + 50 * DAY}" for index in range(2)]
    test_rows = [
        f"{pair},{START_TIME + 60 * DAY}" for pair in ("u,a", "u,a", "u,c", "o1,new", "new_user,a")
    ]
    data = load_dataset(create_log("user,item,timestamp", *old_rows, *new_rows, *test_rows))
    train = data.select_events(data.time < data.time[-1])
    test = data.select_events(data.time == data.time[-1])
    precisions = compute_precisions(fit_pipeline(train), train, test, k=2)
    assert sorted(precisions["buy again"]) == [0.5, 1]
    assert sorted(precisions["bestsellers"]) == [0, 0.5]


def test_auto_outperforms_baselines_on_a_seasonal_log(create_log, tmp_path):
    file = write_order_log(
        ShopProfile(500, 500, 5, 8, repeat_probability=0.4, seasonal_share=0.5),
        tmp_path / "shop.csv",
        0,
    )
    data = load_dataset(create_log(file.read_text()))
    train, test = split_holdout(data, "recommend", 0.1, np.random.default_rng(0))
    model, *baselines = map(
        np.mean, compute_precisions(fit_pipeline(train, "auto", budget=4), train, test).values()
    )
    assert model > 1.1 * max(baselines)
