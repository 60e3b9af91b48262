"""Dashboard sessions and links end with their key or at Sign out; `keys` finds the served home."""

import asyncio
import time
from contextlib import nullcontext
from types import SimpleNamespace

import httpx
import pytest
from fastapi import Depends, FastAPI, Response

from app.auth import tokens
from app.auth.keys import Key, Keyring, serve_keys
from app.cli import keys as keys_command
from app.dashboard import sign_in
from app.errors import ConflictError
from app.settings import Settings
from storage.database import create_database_client
from storage.repositories import sign_outs


@pytest.fixture
def admin_key(tmp_path):
    key = Key(Settings(home=tmp_path), "admin")
    key.create_file()
    return key


@pytest.fixture
def open_browser(tmp_path, database, database_url, admin_key):
    """Each client talks to a new application, as to another worker or after a restart."""
    databases = []

    def open_browser(cookies=None):
        app = FastAPI()
        databases.append(create_database_client(database_url))
        app.state.keys = Keyring(Settings(home=tmp_path))
        app.state.worker = SimpleNamespace(
            database=databases[-1], model_manager=SimpleNamespace(catalogue=None)
        )
        app.include_router(sign_in.router)
        app.get("/", dependencies=[Depends(sign_in.require_admin)])(lambda: None)
        app.add_exception_handler(sign_in.SignedOutError, lambda *_: Response(status_code=401))

        async def call_without_key(scope, receive, send):
            await app({**scope, "role": None}, receive, send)

        async def send_request(request):
            response = await httpx.ASGITransport(call_without_key).handle_async_request(request)
            content = await response.aread()
            return httpx.Response(response.status_code, headers=response.headers, content=content)

        transport = httpx.MockTransport(lambda request: asyncio.run(send_request(request)))
        return httpx.Client(
            base_url="http://localhost", cookies=cookies, transport=transport, follow_redirects=True
        )

    yield open_browser
    for worker_database in databases:
        worker_database.engine.dispose()


def create_link(key):
    return f"/dashboard/sign-in?ticket={tokens.encode_token(tokens.create_token(key), 'link')}"


def get_status(browser, path="/"):
    return browser.get(path).status_code


def test_retiring_a_key_ends_the_sessions_and_links_that_it_opened(open_browser, admin_key):
    old_key = admin_key.read_accepted_keys()[0]
    link = create_link(old_key)
    admin_key.rotate_key()
    by_old_key, by_link, by_new_key = browsers = [open_browser() for _ in range(3)]
    by_old_key.post("/dashboard/sign-in", data={"key": old_key})
    by_link.get(link)
    by_new_key.post("/dashboard/sign-in", data={"key": admin_key.read_accepted_keys()[0]})
    assert [*map(get_status, browsers)] == [200, 200, 200]
    admin_key.retire_old_key()
    assert [*map(get_status, browsers)] == [401, 401, 200]
    assert get_status(open_browser(), link) == 401
    assert by_old_key.post("/dashboard/sign-in", data={"key": old_key}).status_code == 401


@pytest.mark.parametrize("method", ["link", "key"])
def test_sign_out_ends_the_cookie_and_earlier_links(open_browser, admin_key, method):
    key = admin_key.read_accepted_keys()[0]
    link = create_link(key)
    browser = open_browser()
    other_browser = open_browser()
    other_browser.post("/dashboard/sign-in", data={"key": key})
    open_browser().post("/dashboard/sign-out")  # without a session, which must end nothing
    assert get_status(open_browser(), link) == 200
    if method == "link":
        browser.get(link)
    else:
        browser.post("/dashboard/sign-in", data={"key": key})
    cookies = dict(browser.cookies)
    assert get_status(open_browser(cookies)) == 200
    browser.post("/dashboard/sign-out")
    assert (get_status(open_browser(cookies)), get_status(open_browser(), link)) == (401, 401)
    assert (get_status(other_browser), get_status(open_browser(), create_link(key))) == (200, 200)


def test_sign_out_records_are_deleted_once_expired(database):
    sign_outs.record_sign_out(database, "first", retention_seconds=100)
    sign_outs.record_sign_out(database, "second", retention_seconds=100)
    assert sign_outs.is_signed_out(database, "first")
    sign_outs.record_sign_out(database, "third", retention_seconds=0)
    assert [sign_outs.is_signed_out(database, value) for value in ("first", "third")] == [
        False,
        True,
    ]


def test_token_is_valid_only_for_its_key_purpose_and_lifetime(monkeypatch):
    token = tokens.create_token("key")
    text = tokens.encode_token(token, "link")
    assert tokens.decode_token(text, "link", ["other", "key"]) == token
    assert tokens.decode_token(text, "link", ["other"]) is None
    assert tokens.decode_token(text, "cookie", ["key"]) is None
    assert [tokens.decode_token(value, "link", ["key"]) for value in ("", "é.é.é", text[1:])] == [
        None
    ] * 3
    monkeypatch.setattr(time, "time", lambda: token.issued_at + 3602)
    assert tokens.decode_token(text, "link", ["key"]) is None


@pytest.mark.parametrize(
    ("homes_with_keys", "served_home", "expected_home"),
    [
        ([".", "demo"], "demo", "demo"),
        ([".", "demo"], ".", "."),
        ([".", "demo"], None, "."),
        (["demo"], None, "demo"),
    ],
)
def test_keys_command_changes_the_served_home(
    tmp_path, monkeypatch, homes_with_keys, served_home, expected_home
):
    monkeypatch.setenv("NEXTPICK_HOME", str(tmp_path))
    for home in homes_with_keys:
        Key(Settings(home=tmp_path / home), "api").create_file()
    with serve_keys(Settings(home=tmp_path / served_home)) if served_home else nullcontext():
        keys_command.rotate_key("api")
        assert [*tmp_path.rglob("old-api.key")] == [tmp_path / expected_home / "old-api.key"]
        keys_command.retire_old_key("api")
        assert [*tmp_path.rglob("old-api.key")] == []


def test_rotate_refuses_a_home_without_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTPICK_HOME", str(tmp_path / "unused"))
    with pytest.raises(ConflictError, match="NEXTPICK_HOME"):
        keys_command.rotate_key("admin")
    assert not (tmp_path / "unused").exists()
