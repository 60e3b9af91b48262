"""Prints the service's URL and example curl commands, once it accepts connections."""

import json
import shlex
import socket
import time
from contextlib import suppress
from threading import Thread
from urllib.parse import quote

from app.auth import tokens
from app.auth.keys import Key, Role
from app.settings import Settings
from storage.database import Database
from storage.repositories import histories, versions

_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def print_startup_message(
    settings: Settings,
    database: Database,
    host: str,
    port: int,
    *,
    no_key: bool,
    sign_in_link: bool,
) -> None:
    """Start a thread that prints the message once `port` is open.

    The examples use ids from `database`, and refer to each key without containing its value.
    """
    host = _LOOPBACK_BY_WILDCARD.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    user_id, item_ids = histories.read_example_ids(database)
    user_id = user_id or "someone"
    item_id = next(iter(item_ids), "something")
    active_version = versions.get_active_version(database)
    can_predict = active_version and "predict" in active_version.pipelines

    def format_curl(path: str, role: Role | None, body: object = None) -> str:
        arguments = ["curl", shlex.quote(url + path)]
        if role:
            arguments += ["-H", f'"X-API-Key: {_format_key_reference(Key(settings, role))}"']
        if body is not None:
            arguments += ["-H 'Content-Type: application/json' -d", shlex.quote(json.dumps(body))]
        return "  " + " ".join(arguments)

    api_role: Role | None = None if no_key else "api"
    dashboard_url = f"{url}/"
    if sign_in_link:
        token = tokens.create_token(Key(settings, "admin").read_accepted_keys()[0])
        dashboard_url += f"dashboard/sign-in?ticket={tokens.encode_token(token, 'link')}"
    candidates_body = {"user_id": user_id, "items": item_ids}
    lines = [
        f"\nThe dashboard is at {dashboard_url}",
        f"Nextpick is serving at {url}, with its API described at {url}/docs. Try:\n",
        format_curl(f"/recommend/{quote(user_id, safe='')}?k=5", api_role),
        format_curl(f"/similar/{quote(item_id, safe='')}?k=5", api_role),
        format_curl("/session/next", api_role, {"items": [item_id], "k": 5}),
        format_curl("/rank", api_role, candidates_body),
        *([format_curl("/predict", api_role, candidates_body)] if can_predict else []),
        format_curl("/admin/models", "admin"),
    ]
    Thread(target=_print_when_listening, args=("\n".join(lines), host, port), daemon=True).start()


def _print_when_listening(text: str, host: str, port: int) -> None:
    while True:
        with suppress(OSError), socket.create_connection((host, port)):
            print(text, end="\n\n", flush=True)
            return
        time.sleep(0.1)


def _format_key_reference(key: Key) -> str:
    """Return a shell expression that expands to the value of `key`."""
    if key.configured_key:
        return f"${key.setting_name}"
    return f"$(cat {shlex.quote(str(key.path.resolve()))})"
