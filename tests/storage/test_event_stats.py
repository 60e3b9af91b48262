"""Recent activity is read by actor, so that one actor cannot displace the others."""

import time

import pytest

from app.monitoring.anomalies import read_log_time
from domain.events import Event
from domain.feedback import ITEM_ID_INDEX
from storage.repositories import event_stats, events

START = 1_700_000_000


@pytest.mark.parametrize("actor_field", ["user_id", "session_id"])
def test_one_actor_displaces_no_other_and_does_not_move_the_log_time(
    database, monkeypatch, actor_field
):
    monkeypatch.setattr(event_stats, "_WINDOW_EVENT_COUNT", 100)
    monkeypatch.setattr(event_stats, "_MAX_ACTOR_EVENT_COUNT", 10)
    assert read_log_time(database) is None
    normal_events = [
        Event(**{field: f"a{n}"}, item_id="tea", timestamp=START + n)
        for n, field in enumerate(["user_id", "session_id"] * 10)
    ]
    flood_events = [Event(**{actor_field: "flooder"}, item_id="made-up")] * 150
    future_events = [
        Event(session_id=f"f{n}", item_id="mug", timestamp=time.time() + 86_400) for n in range(7)
    ]
    events.append_events(database, normal_events + flood_events + future_events)
    histories = event_stats.read_recent_histories(database)
    assert [{event[ITEM_ID_INDEX] for event in each} for each in histories] == [{"tea"}] * 20 + [
        {"made-up"}
    ]
    assert read_log_time(database) == (START + 16) * 10**6
