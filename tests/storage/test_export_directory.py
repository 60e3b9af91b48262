"""An export replaces an earlier one only if that loses nothing, however it is interrupted."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from app.cli.main import cli
from app.errors import NotFoundError
from domain.events import Event
from storage.database import open_database
from storage.errors import BadFileError
from storage.repositories import event_deletion, events, histories, users
from storage.temporary_directories import lock_directory
from storage.transfer.export import FILE_NAMES, MANIFEST_NAME
from storage.transfer.export_directory import export_store


@pytest.fixture
def database(tmp_path):
    database = open_database(f"sqlite:///{tmp_path}/log.db")
    events.append_events(
        database, [Event(user_id=user_id, item_id="tea") for user_id in "aaaaaaab"]
    )
    return database


@pytest.fixture
def backup(database, tmp_path):
    export_store(database, tmp_path / "backup")
    return tmp_path / "backup"


def read_files(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


def test_export_from_another_working_directory_creates_no_store(backup, tmp_path, monkeypatch):
    expected_files = read_files(backup)
    (working_directory := tmp_path / "cron").mkdir()
    monkeypatch.chdir(working_directory)
    result = CliRunner().invoke(cli, ["export", str(backup)])
    assert isinstance(result.exception, NotFoundError)
    assert (read_files(working_directory), read_files(backup)) == ({}, expected_files)


def test_export_of_another_store_is_refused_unless_forced(backup, tmp_path):
    expected_files = read_files(backup)
    empty_database = open_database(f"sqlite:///{tmp_path}/empty.db")
    with pytest.raises(BadFileError, match="another store"):
        export_store(empty_database, backup)
    assert read_files(backup) == expected_files
    assert export_store(empty_database, backup, force=True)["events"] == 0


def test_export_that_lost_most_events_is_refused(database, backup):
    event_deletion.delete_events(database, event_deletion.EventSelection(user_ids=["a"]))
    with pytest.raises(BadFileError, match="has 8 events, and this store has only 1"):
        export_store(database, backup)


def test_export_after_erasure_replaces_earlier_export(database, backup):
    users.erase_user(database, "a")
    assert export_store(database, backup)["events"] == 1
    assert {path.stat().st_mode & 0o077 for path in (backup, *backup.iterdir())} == {0}


@pytest.mark.parametrize("hidden_name", [".partial", ".k2x_9abq"])
@pytest.mark.parametrize("is_first_export", [True, False])
def test_retry_removes_partial_copy(database, tmp_path, hidden_name, is_first_export):
    directory = tmp_path / "backup"
    if not is_first_export:
        export_store(database, directory)
    (directory / hidden_name).mkdir(parents=True)
    (directory / hidden_name / FILE_NAMES["events"]).write_text('{"user_id": "a", "ite')
    assert export_store(database, directory)["events"] == 8
    assert read_files(directory).keys() == {MANIFEST_NAME, *FILE_NAMES.values()}


def test_export_interrupted_while_moving_files_is_fully_restorable(
    database, backup, tmp_path, monkeypatch
):
    events.append_events(database, [Event(user_id="c", item_id="tea")])
    replace_file = Path.replace

    def replace_and_interrupt(source, target):
        replace_file(source, target)
        if target.parent == backup:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            export_store(database, backup)
    monkeypatch.setenv("NEXTPICK_HOME", str(tmp_path / "home"))
    assert CliRunner().invoke(cli, ["import", str(backup)]).exit_code == 0
    restored_database = open_database(f"sqlite:///{tmp_path}/home/nextpick.db")
    assert histories.get_log_position(restored_database)[0] == 9


def test_export_refuses_used_or_locked_directory(database, backup, tmp_path):
    with pytest.raises(BadFileError, match="in use"):
        export_store(database, tmp_path)
    with lock_directory(backup), pytest.raises(BadFileError, match="another export"):
        export_store(database, backup)
