"""Rules over a model whose order is known: item 0, then item 1, and so on."""

import time

import numpy as np
import pytest

from domain.feedback import build_view_event
from domain.items import Item, get_product_id
from engine import explanations
from engine.catalogue.catalogue import Catalogue
from engine.pipeline import Pipeline
from engine.queries import Query
from engine.recommender import Recommender
from engine.rules.filter_parser import parse_filter
from engine.rules.rules import Rules, parse_boost, parse_diversity_cap
from models.base.scorer import Config
from models.baselines.popular import PopularityModel

SIZE = 10_000
SHIRT = get_product_id("", "shirt")


class FixedOrderModel(PopularityModel):
    is_personalised = True


def build_item(item_id, available=True, group=None, added_at=None, **attributes):
    return Item(str(item_id), available, attributes, group, added_at)


def build_recommender(product_ids, *items):
    scorers = (FixedOrderModel(Config()), PopularityModel(Config()))
    scores = np.linspace(1, 0.1, len(product_ids), dtype=np.float32)
    for scorer in scorers:
        scorer.restore_arrays({"item_vectors": scores[None]})
    catalogue = Catalogue()
    catalogue.update_items(items)
    user_keys = np.empty(0, np.int64)
    is_repeatable = np.zeros(len(product_ids), bool)
    pipeline = Pipeline(*scorers, [*map(str, product_ids)], user_keys, is_repeatable)
    return Recommender("v", {"recommend": pipeline}, catalogue)


@pytest.fixture(scope="module")
def large_recommender():
    items = (build_item(n, n=n, rare=n % 1000 == 999, tier=n // 2500) for n in range(SIZE))
    return build_recommender(range(SIZE), *items)


def build_query(
    k=5,
    history=(),
    kind="recommend",
    filter=None,
    boost=(),
    diversify=(),
    blocked=(),
    pinned=(),
    new_share=0.0,
    **fields,
):
    rules = Rules(
        filters=(parse_filter(filter),) if filter else (),
        boosts=tuple(map(parse_boost, boost)),
        diversity_caps=tuple(map(parse_diversity_cap, diversify)),
        blocked_item_ids=blocked,
        pinned_item_ids=pinned,
        new_share=new_share,
    )
    events_field = "history" if kind == "recommend" else "context_events"
    fields[events_field] = [*map(build_view_event, history)]
    return Query(kind, k, rules=rules, **fields)


def get_item_ids(recommender, **options):
    (result,) = recommender.run_queries([build_query(**options)])
    scores = [score for _, score in result.items]
    assert scores == sorted(scores, reverse=True)
    assert np.isfinite(scores).all()
    return " ".join(item for item, _ in result.items)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"filter": "rare", "k": 11}, " ".join(str(n) for n in range(999, SIZE, 1000))),
        ({"boost": ["n == 5 ^ 4"]}, "0 5 1 2 3"),
        ({"boost": ["rare ^ 900"]}, "0 999 1 1999 2"),
        ({"boost": ["n < 700 ^ 0.001"], "k": 2}, "700 701"),
        ({"diversify": ["tier:2"]}, "0 1 2500 2501 5000"),
        ({"diversify": ["tier", "n:2"]}, "0 2500 5000 7500"),
        ({"filter": "n > 3 and tier == anchor.tier and n != anchor.n", "k": 1}, "4"),
        ({"diversify": ["tier"]}, "0 2500 5000 7500"),
        (
            {"diversify": ["tier"], "filter": "rare", "boost": ["n > 9000 ^ 20"]},
            "9999 999 2999 5999",
        ),
        ({"pinned": ("9", "2", "x"), "blocked": ("0",), "history": ["9", "1"]}, "9 2 3 4 5"),
        (
            {"pinned": ("9", "8", "7"), "previous_page_items": ["9", "0"], "filter": "n != 8"},
            "7 1 2 3 4",
        ),
        ({"kind": "session", "history": ["2600"], "filter": "tier == anchor.tier", "k": 1}, "2500"),
    ],
)
def test_rules_apply_at_any_candidate_depth(large_recommender, options, expected):
    assert get_item_ids(large_recommender, **options) == expected


def test_each_list_element_counts_towards_diversity_cap():
    tags = [["a", "b"], ["c", "b"], ["c"], [], []]
    recommender = build_recommender(
        range(5), *(build_item(n, tags=each) for n, each in enumerate(tags))
    )
    assert get_item_ids(recommender, diversify=["tags"]) == "0 2 3 4"


@pytest.fixture
def variant_recommender():
    """The model was trained with the shirts as one group. The hats were grouped after training."""
    shirts = (build_item(f"shirt-{size}", group="shirt", size=size) for size in "lms")
    hats = (build_item(f"hat-{n}", group="hat") for n in (1, 2))
    return build_recommender([SHIRT, "hat-2", "hat-1", "bag"], *shirts, *hats)


def test_list_contains_one_available_variant_per_product(variant_recommender):
    assert get_item_ids(variant_recommender) == "shirt-l hat-1 bag"
    assert get_item_ids(variant_recommender, filter="size == 's'") == "shirt-s"
    assert get_item_ids(variant_recommender, boost=["size == 'm'"], k=1) == "shirt-m"
    assert get_item_ids(variant_recommender, history=["shirt-s"], seen="include", k=1) == "shirt-s"
    variant_recommender.catalogue.update_items(
        [build_item(f"shirt-{size}", False, "shirt") for size in "lm"]
    )
    assert get_item_ids(variant_recommender, k=1) == "shirt-s"
    assert get_item_ids(variant_recommender, blocked=("shirt-s", "hat-1")) == "hat-2 bag"


def test_diversity_cap_substitutes_variants_and_prefers_users_own():
    groups = [f"g{n}" for n in range(200)]
    colours = (
        build_item(g + c, group=g, colour=c if g > "g97" else "a") for g in groups for c in "abc"
    )
    recommender = build_recommender([get_product_id("", each) for each in groups], *colours)
    assert get_item_ids(recommender, diversify=["colour"]) == "g0a g98b g99c"
    assert (
        get_item_ids(recommender, diversify=["colour"], history=["g0c"], seen="include", k=1)
        == "g0c"
    )


def test_session_list_keeps_pinned_item_that_user_has_seen(large_recommender):
    query = build_query(2, ["5"], "session", pinned=("1",), seen="exclude")
    (result,) = large_recommender.run_queries(
        [query._replace(history=[build_view_event("0"), build_view_event("1")])]
    )
    assert [item for item, _ in result.items] == ["1", "2"]


def test_variants_are_excluded_together_when_seen_or_anchor(variant_recommender):
    variant_recommender.catalogue.update_items([build_item("shirt-xl", group="shirt")])
    assert get_item_ids(variant_recommender, history=["shirt-xl", "hat-2"]) == "bag"
    assert get_item_ids(variant_recommender, kind="similar", history=["shirt-m"]) == "hat-1 bag"
    assert get_item_ids(variant_recommender, kind="similar", history=["hat-1"]) == "shirt-l bag"
    assert (
        get_item_ids(variant_recommender, previous_page_items=["shirt-s"], exclude=["hat-2"])
        == "bag"
    )
    assert get_item_ids(
        variant_recommender, kind="rank", history=["x", "bag", "shirt-s", "shirt-l"]
    ) == ("shirt-l shirt-s bag x")


@pytest.fixture
def cold_start_recommender():
    names = ["green tea", "iron pan", *(f"thing{n}" for n in range(20))]
    recommender = build_recommender(
        range(22), *(build_item(n, name=name) for n, name in enumerate(names))
    )
    assert get_item_ids(recommender, k=1) == "0"
    new_names = {"matcha": "Powdered green teas", "wok": "round iron pan"}
    recommender.catalogue.update_items(
        [build_item(n, added_at=time.time(), name=name) for n, name in new_names.items()]
    )
    return recommender


def test_cold_start_item_is_retrieved_by_text_similarity(cold_start_recommender):
    assert get_item_ids(cold_start_recommender, kind="similar", history=["matcha"], k=2) == "0 1"
    assert get_item_ids(cold_start_recommender, kind="similar", history=["wok"], k=2) == "1 0"
    assert get_item_ids(cold_start_recommender, history=["wok"], k=1, new_share=0.1) == "1"
    assert get_item_ids(cold_start_recommender, filter="name == 'round iron pan'") == "wok"
    assert get_item_ids(
        cold_start_recommender, kind="similar", history=["1"], k=10, new_share=0.1
    ).endswith(" wok")


def test_cold_start_items_fill_at_most_new_share_of_personal_list(cold_start_recommender):
    assert get_item_ids(cold_start_recommender, history=["0"], k=4, new_share=0.5) == "1 matcha 2 3"
    assert (
        get_item_ids(cold_start_recommender, history=["0"], k=5, new_share=0.1) == "1 2 3 4 matcha"
    )
    assert (
        explanations.explain_item(
            cold_start_recommender, build_query(history=["wok"]), "wok"
        ).reason
        == "seen"
    )
    assert get_item_ids(cold_start_recommender, history=["0"], k=4) == "1 2 3 4"
    assert (
        get_item_ids(cold_start_recommender, history=["0", "matcha"], k=4, new_share=0.5)
        == "1 2 3 4"
    )
    assert get_item_ids(cold_start_recommender, k=4, new_share=0.5) == "0 1 2 3"


@pytest.mark.parametrize(
    ("item", "options", "expected"),
    [
        ("1", {}, (True, "popular", 2)),
        ("7", {"pinned": ("7",)}, (True, "pinned", 1)),
        ("x", {}, (False, "unknown", None)),
        ("1", {"blocked": ("1",)}, (False, "blocked", None)),
        ("1", {"filter": "rare"}, (False, "filtered", None)),
        ("1", {"exclude": ["1"]}, (False, "excluded", None)),
        ("1", {"history": ["1"]}, (False, "seen", None)),
        ("3", {"diversify": ["tier:2"]}, (False, "diversified", 4)),
        ("40", {}, (False, "outranked", 41)),
        ("4000", {}, (False, "outranked", None)),
    ],
)
def test_explanation_gives_reason_and_rank(large_recommender, item, options, expected):
    assert explanations.explain_item(large_recommender, build_query(**options), item) == expected
