"""The shortcuts for a repeated file, and for a new untimed one, give the results of the rules."""

import pytest

from storage.importing.events import import_events
from storage.transfer.undo import undo_import
from tests.storage.test_events import read_event_values


@pytest.fixture
def import_rows(database, tmp_path):
    def import_rows(*files, header="user,item,timestamp"):
        paths = [tmp_path / f"{index}.csv" for index in range(len(files))]
        for path, rows in zip(paths, files, strict=True):
            path.write_text("\n".join([header, *rows]))
        return import_events(database, paths, {})

    return import_rows


def build_timed_rows(item_ids):
    return [f"ann,{item_id},2024-05-01" for item_id in item_ids]


@pytest.mark.parametrize(
    ("earlier_imports", "last_files", "expected_stored_count", "expected_item_ids"),
    [
        (["aba"], ["aba"], 0, "aab"),
        (["aba"], ["aba", "aba"], 0, "aab"),
        (["aba"], ["abc"], 1, "abc"),
        (["aba"], ["ba", "a"], 0, "ab"),  # a part of an import asserts the oldest equal event
        (["ab", "aa"], ["a"], 0, "a"),
    ],
)
def test_repeated_rows_survive_undo_of_earlier_imports(
    database, import_rows, earlier_imports, last_files, expected_stored_count, expected_item_ids
):
    reports = [import_rows(build_timed_rows(item_ids)) for item_ids in earlier_imports]
    last_report = import_rows(*map(build_timed_rows, last_files))
    assert last_report.stored_count == expected_stored_count
    for report in reports:
        undo_import(database, report.import_id)
    assert "".join(sorted(read_event_values(database, "item_id"))) == expected_item_ids
    undo_import(database, last_report.import_id)
    assert not read_event_values(database, "item_id")


def test_untimed_rows_that_equal_those_of_another_file_are_stored_and_reported(import_rows):
    import_rows(["ann,a", "ann,a", "bob,b"], header="user,item")
    rows = ["cat,c", "ann,a", "bob,b", "bob,b"]
    report = import_rows(rows, header="user,item")
    assert report.stored_count == 4
    expected_note = "Doubtful matches: 3 rows (first: user_id 'ann', item_id 'a') were stored"
    assert any(note.startswith(expected_note) for note in report.notes)
    assert import_rows(rows[::-1], header="user,item").stored_count == 0
