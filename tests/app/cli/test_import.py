"""Imports describe how feedback is interpreted, also in a dry run and over HTTP."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from app.admin.upload_process import Upload
from app.cli.main import cli
from tests.support.synthetic_data import write_event_csv

EXPECTED_SUMMARY = "Ratings are read as out of 10: 5 or more is positive. 60.0% of events"


@pytest.fixture
def ratings_path(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTPICK_HOME", str(tmp_path / "home"))
    rows = [(f"u{user}", f"i{rating}", rating) for user in range(20) for rating in range(1, 11)]
    return write_event_csv(tmp_path / "ratings.csv", rows, "user_id,item_id,rating")


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_import_command_describes_rating_scale(ratings_path, flags):
    result = CliRunner().invoke(cli, ["import", str(ratings_path), *flags], catch_exceptions=False)
    assert result.stderr.count(EXPECTED_SUMMARY) == 1


@pytest.mark.parametrize("dry_run", [False, True])
def test_upload_notes_describe_rating_scale(ratings_path, dry_run):
    CliRunner().invoke(cli, ["imports", "list"], catch_exceptions=False)  # creates the schema
    command = [sys.executable, "-m", "app.admin.upload_process", ratings_path]
    output = subprocess.check_output(
        command, input=Upload(dry_run=dry_run).model_dump_json(), text=True
    )
    assert EXPECTED_SUMMARY in json.loads(output)["notes"][-1]
