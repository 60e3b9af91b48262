"""The report's verdict, with real training runs on logs of known structure."""

import torch

from models.training_spec import TrainingSpec
from storage.importing.events import import_events
from tests.support.synthetic_data import GUEST_HEADER, make_sorted_guest_orders, write_event_csv
from training.backtest import run_backtest
from training.evaluate import open_temporary_database
from training.loading import load_dataset

CPU = torch.device("cpu")
ORDER_COUNT = 1000


def get_verdict(directory, rows):
    file = write_event_csv(directory / "orders.csv", rows, GUEST_HEADER)
    with open_temporary_database(
        file, lambda database, path: import_events(database, [path], {})
    ) as database:
        data = load_dataset(database)
    return run_backtest(data, TrainingSpec(budget=1), CPU, 0, lambda *_: None).outcome


def test_report_claims_at_most_one_win_on_20_noise_logs_with_sorted_baskets(tmp_path):
    verdicts = [
        get_verdict(tmp_path, make_sorted_guest_orders(seed, ORDER_COUNT)) for seed in range(20)
    ]
    assert "too_little_data" not in verdicts
    assert verdicts.count("better") <= 1


def test_report_claims_a_win_on_sorted_baskets_with_real_structure(tmp_path):
    rows = make_sorted_guest_orders(0, ORDER_COUNT, category_count=5)
    assert get_verdict(tmp_path, rows) == "better"
