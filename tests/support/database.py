"""Fixtures that give a test its own SQLite and PostgreSQL database."""

import shutil
import time
from secrets import token_hex

import pytest
from sqlalchemy import func, select

from storage.database import open_database
from storage.database.schema import events, state
from tests.support.servers import create_postgres_database


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "log.db"
    open_database(f"sqlite:///{path}").engine.dispose()
    return path


@pytest.fixture(scope="session")
def postgres_template(postgres_url):
    url = create_postgres_database(postgres_url)
    open_database(url).engine.dispose()
    return url.rpartition("/")[2]


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """The URL of a new database, which has no tables unless the test also uses `database`.

    In that case it is a copy of a migrated template, which is faster than running the migrations.
    """
    is_migrated = "database" in request.fixturenames
    if request.param == "sqlite":
        if is_migrated:
            shutil.copy(request.getfixturevalue("sqlite_template"), tmp_path / "log.db")
        return f"sqlite:///{tmp_path}/log.db"
    template = request.getfixturevalue("postgres_template") if is_migrated else "template1"
    return create_postgres_database(request.getfixturevalue("postgres_url"), template)


@pytest.fixture
def database(database_url):
    database = open_database(database_url)
    # The migrations generate these values for each database, so a copy needs its own.
    tokens = {"revision": token_hex(16), "store_id": token_hex(4), "secret": token_hex(16)}
    timestamps = dict.fromkeys(("created_at", "retention_clock"), time.time())
    with database.begin_write() as connection:
        connection.execute(state.update().values(tokens | timestamps))
    yield database
    database.engine.dispose()


def count_stored_events(database):
    with database.open_connection() as connection:
        return connection.scalar(select(func.count()).select_from(events))
