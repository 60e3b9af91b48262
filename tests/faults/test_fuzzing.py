"""Generated requests and files, from fixed seeds. None may cause an unhandled error."""

import subprocess
from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from storage.errors import BadFileError
from storage.importing.attributes import import_attributes
from storage.importing.events import import_events
from tests.support.database import count_stored_events
from tests.support.service import ADMIN_KEY, EXECUTABLE, Nextpick
from tests.support.synthetic_data import write_rating_dataset

CHECKS = "not_a_server_error,response_schema_conformance"


def test_requests_generated_from_openapi_cause_no_server_error(tmp_path, database_url):
    shop = Nextpick(tmp_path / "shop", database_url=database_url)
    write_rating_dataset(shop.directory)
    shop.run_command("import", "ratings.csv", "--items", "items.csv", "--users", "users.csv")
    shop.run_command("train", "--set", "epochs=1", "--force")
    with shop.run_server("--no-jobs") as api:
        options = f"--seed 5 --max-examples 10 --checks {CHECKS} --phases examples,coverage,fuzzing"
        options += " --request-timeout 120 --suppress-health-check too_slow"
        command = [EXECUTABLE.with_name("schemathesis"), "run", f"{api.base_url}/openapi.json"]
        command += [*options.split(), "-H", f"X-API-Key: {ADMIN_KEY}"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
        assert api.get_metrics()["requests_total /events 2xx"] > 0


HEADERS = st.sampled_from(
    ["session", "type", "time", "date", "rating", "qty", "price", "order id", "event_id", "tags"]
) | st.text(max_size=6)
EDGE_CASE_CELLS = [
    *("", " ", "NULL", "nan", "inf", "-0", "1e999", "1,234", "17850.0", "9" * 30, "\0", '"', "²"),
    *("2025-03-01", "31/12/2025", "01/02/03", "0000-00-00", "9999-12-31T23:59:59-23:59", "45000"),
    *("12:61", "1 March", "1700000000", "1e-999999999", "2025-01-01 00:00 +99:99", "a|b", "(3)"),
]
CELLS = st.sampled_from(EDGE_CASE_CELLS) | st.text(max_size=12) | st.integers().map(str)


@st.composite
def draw_file_content(draw):
    header = ["user", "item", *draw(st.lists(HEADERS, max_size=4))]
    rows = draw(st.lists(st.tuples(*[CELLS] * len(header)), max_size=5))
    separator = draw(st.sampled_from(",;\t|"))
    quote = draw(st.sampled_from(["", '"']))
    lines = (separator.join(quote + cell + quote for cell in row) for row in [header, *rows])
    text = draw(st.sampled_from(["\n", "\r\n", "\r"])).join(lines)
    return text.encode() + draw(st.just(b"") | st.binary(max_size=8))


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=list(HealthCheck),
)
@given(
    content=draw_file_content() | st.binary(),
    kind=st.sampled_from(["events", "events", "items", "users"]),
)
def test_any_file_is_imported_or_rejected_atomically(database, tmp_path, content, kind):
    (file := tmp_path / "any.csv").write_bytes(content)
    initial_count = count_stored_events(database)
    stored_count = 0
    with suppress(BadFileError):
        if kind == "events":
            stored_count = import_events(database, [file], {}).stored_count
            assert import_events(database, [file], {}).stored_count == 0
        else:
            import_attributes(database, kind, [file], {})
    assert count_stored_events(database) == initial_count + stored_count
