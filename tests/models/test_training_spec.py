"""Planning of training specs from a model name, a preset and `--set` keys."""

import pytest

from models.errors import TrainingSpecError
from models.training_spec import TrainingSpec, plan_training


def test_retraining_repeats_the_active_specs():
    active_specs = {"recommend": {"model": "dccf", "preset": "paper", "set": {"width": 8}}}
    other_tasks = ["session", "rank", "predict", "newcomers"]
    assert plan_training(None, None, {"epochs": 3}, active_specs) == {
        "recommend": TrainingSpec(model="dccf", preset="paper", set={"width": 8, "epochs": 3}),
        **dict.fromkeys(other_tasks, TrainingSpec(model="auto", set={"epochs": 3})),
    }


def test_budget_persists_and_applies_only_to_models_that_accept_it():
    active_specs = {"recommend": {"model": "dccf"}, "session": {"model": "auto", "budget": 9}}
    assert plan_training(None, None, {}, active_specs)["session"].budget == 9
    specs = plan_training(None, None, {"budget": "30"}, active_specs)
    assert (specs["recommend"].budget, specs["session"].budget) == (None, 30)


def test_weights_persist_for_retraining():
    spec = plan_training("auto", None, {"weights": "view:1, Add To Cart:2.5"}, {})["session"]
    assert spec.weights == {"view": 1, "add_to_cart": 2.5}
    assert plan_training(None, None, {}, {"session": spec.model_dump()})["session"] == spec


def test_named_model_uses_its_defaults_and_only_its_own_tasks():
    active_specs = {"recommend": {"model": "dccf", "set": {"width": 8}}}
    assert plan_training("dccf", None, {}, active_specs) == {
        "recommend": TrainingSpec(model="dccf")
    }


def test_setting_applies_to_models_that_have_it_and_overrides_the_preset():
    specs = plan_training(None, "paper", {"contrast": "0"}, {"session": {"model": "clsr-gnn"}})
    settings = specs["session"].build_config("session").model_dump()
    assert (settings["contrast"], settings["width"], specs["recommend"].set) == (0, 100, {})


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("dcf", {}, "no model 'dcf'; the models are auto, blend"),
        ("dccf", {"widht": 8}, "no setting 'widht'.*width"),
        ("dccf", {"width": "wide"}, "setting width: .*integer"),
        ("dccf", {"learning_rate": "nan"}, "setting learning_rate: .*finite"),
        ("auto", {"budget": 0}, "setting budget: .*greater than 0"),
        ("auto", {"signals": "links"}, "no setting 'signals'"),
        ("auto", {"weights": "view"}, "setting weights: expected .* view:1"),
        ("auto", {"weights": "view:-1"}, "setting weights: .*greater than or equal to 0"),
        ("dccf", {"embedding_dim": 8}, "no setting 'embedding_dim'"),
        ("auto", {"pool": 1}, "setting pool: .*greater than or equal to 64"),
        ("auto", {"accept_disliked": 1}, "settings: with defer_liked=18 .* never pay"),
        ("dccf", {"budget": 9}, "no setting 'budget'"),
        ("popular", {"epochs": 1}, "no setting 'epochs'"),
    ],
)
def test_error_names_the_invalid_model_or_setting(model, settings, message):
    with pytest.raises(TrainingSpecError, match=message):
        plan_training(model, None, settings, {})
