"""Events that share a timestamp, and the lines of one order, have no order."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from domain.ties import number_tie_groups, shuffle_ties
from models.papers.clsr_gnn import CLSRGNN, CLSRConfig
from models.training_spec import plan_training
from models.two_stage.signals.base import TrainingMatrices
from models.two_stage.signals.context import DataProfile, HistoryContext
from tests.support.synthetic_data import make_dataset, make_histories
from training.evaluation.tasks import split_holdout
from training.fitting import Fitter
from training.loading import load_dataset

START_TIMESTAMP = 1_700_000_000
HEADER = "user_id,session_id,item_id,timestamp,order_id,position"
# Formats of a line, from its basket's number, its item, its time and its index in the basket.
TIED_LINES = {
    "timestamp": "u{basket},s{basket},{item},{basket_time},,",
    "timed order": "u{basket},s{basket},{item},{line_time},o{basket},",
    "untimed order": "u{basket},s{basket},{item},,o{basket},",
}
ORDERED_LINES = {
    "timestamps": "u{basket},s{basket},{item},{line_time},,",
    "position": "u{basket},s{basket},{item},{basket_time},o{basket},{index}",
    "file order": "u{basket},s{basket},{item},,,",
}


def load_sorted_baskets(create_log, line_format):
    rng = np.random.default_rng(0)
    lines = []
    for basket in range(400):
        timestamp = START_TIMESTAMP + 3600 * basket
        category = np.arange(100 + basket % 20, 300, 20)
        for index, item in enumerate(np.sort(rng.choice(category, 5, replace=False))):
            fields = {"basket_time": timestamp, "line_time": timestamp + index, "index": index}
            lines.append(line_format.format(basket=basket, item=item, **fields))
    return load_dataset(create_log(HEADER, *lines))


@pytest.mark.parametrize("is_session_based", [False, True])
@pytest.mark.parametrize("name", [*TIED_LINES, *ORDERED_LINES])
def test_transitions_ascend_only_where_the_order_is_real(create_log, name, is_session_based):
    data = load_sorted_baskets(create_log, (TIED_LINES | ORDERED_LINES)[name])
    profile = DataProfile(is_session_based=is_session_based, has_order=True)
    transitions = TrainingMatrices(data, profile).transitions.toarray()
    skus = np.array(data.item_ids, dtype=int)
    ascending_share = transitions[skus[:, None] < skus].sum() / transitions.sum()
    assert ascending_share == pytest.approx(0.5 if name in TIED_LINES else 1, abs=0.03)


@pytest.mark.parametrize("model", ["blend", "clsr-gnn"])
def test_about_half_of_the_next_items_have_a_higher_id(create_log, model):
    data = load_sorted_baskets(create_log, TIED_LINES["timestamp"])
    settings = {"budget": 1} if model == "blend" else {"epochs": 2}
    spec = plan_training(model, None, settings, {})["session"]
    pipeline, _ = Fitter("session", spec, torch.device("cpu"), 0, lambda *_: None).fit_pipeline(
        data
    )
    anchors = make_histories(*([item] for item in range(data.item_count)))
    seen_pairs = pipeline.get_seen_mask(anchors, "exclude")
    next_items = pipeline.recommend_items(anchors, 3, seen_pairs).items
    skus = np.array(data.item_ids, dtype=int)
    assert (skus[next_items] > skus[:, None]).mean() == pytest.approx(0.5, abs=0.08)


def build_tied_sessions(basket_size):
    """Return one session twice, with the lines of its two baskets ascending and descending."""
    first_basket = [0, 1, 2]
    second_basket = list(range(3, 3 + basket_size))
    ascending = first_basket + second_basket
    descending = first_basket[::-1] + second_basket[::-1]
    timestamps = np.tile(np.repeat([1, 2], [3, basket_size]), 2)
    return replace(make_histories(ascending, descending), time=timestamps)


@pytest.mark.parametrize("basket_size", [4, 150])
def test_position_weights_ignore_the_stored_order_of_tied_events(basket_size):
    profile = DataProfile(is_session_based=True, has_order=True)
    context = HistoryContext(build_tied_sessions(basket_size), profile, log_time=0)
    _, items, weights = context.weighted_items
    totals = np.zeros((2, 3 + basket_size, len(weights)))
    totals[context.events.row, items] = weights.T
    np.testing.assert_array_equal(totals[0], totals[1])


@pytest.mark.parametrize("basket_size", [4, 30])
def test_clsr_gnn_ignores_the_stored_order_of_tied_events_but_not_positions(basket_size):
    model = CLSRGNN(CLSRConfig())
    sessions = build_tied_sessions(basket_size)
    model.initialise_state(make_dataset([range(40)]), np.random.default_rng(0))
    ascending, descending = model.eval().encode_histories(sessions)
    torch.testing.assert_close(ascending, descending)
    positions = np.arange(len(sessions.item), dtype=float)
    ascending, descending = model.encode_histories(replace(sessions, position=positions))
    assert not torch.allclose(ascending, descending, atol=1e-3)


def test_tied_return_still_follows_its_purchase(create_log):
    lines = [
        f"u,i{item},{event_type},{START_TIMESTAMP}"
        for event_type in ("purchase", "return")
        for item in range(30)
    ]
    data = shuffle_ties(load_dataset(create_log("user_id,item_id,type,timestamp", *lines)))
    assert set(number_tie_groups(data)) == {0}
    assert len(data.group_by_user().select_positives().item) == 0


def test_no_order_spans_the_holdout_split(create_log):
    data = load_sorted_baskets(create_log, TIED_LINES["timed order"])
    train, held_out = split_holdout(data, "recommend", 0.101, np.random.default_rng(0))
    assert len(held_out) == 205
    assert not set(train.order) & set(held_out.order)
