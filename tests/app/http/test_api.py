"""The routes, input validation and keys."""

import socket
from contextlib import ExitStack
from urllib.parse import quote
from uuid import uuid4

import httpx
import pytest

from tests.support.service import ADMIN_HEADERS, ADMIN_KEY, API_KEY

LIST_FIELDS = {"items", "source", "model_version", "request_id", "next_cursor", "degraded"}
JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("path", "body", "expected_source"),
    [
        ("/recommend/u1", None, "model"),
        ("/recommend/nobody", None, "popular"),
        ("/popular", None, "popular"),
        ("/similar/tea1", None, "model"),
        ("/similar/nothing", None, "popular"),
        ("/session/next", {"items": ["tea1"]}, "model"),
        ("/session/next", {"items": []}, "popular"),
        ("/session/next", {"session_id": "none", "user_id": "u1"}, "model"),
    ],
)
def test_list_routes_share_response_schema_and_accept_k_and_exclude(
    api, path, body, expected_source
):
    result = api.request_json(path, body)
    item_ids = [item["item_id"] for item in result["items"]]
    scores = [item["score"] for item in result["items"]]
    assert set(result) - {"unknown_items"} == LIST_FIELDS
    assert (result["source"], result["degraded"], len(set(item_ids))) == (expected_source, [], 10)
    assert scores == sorted(scores, reverse=True)
    options = {"k": 3, "exclude": item_ids[:2]}
    page = api.get_item_ids(path, body | options) if body else api.get_item_ids(path, **options)
    assert page == item_ids[2:5]


def test_long_exclude_list_can_be_comma_separated(api):
    top_item, *other_items = api.get_item_ids("/popular")
    exclude = ",".join([*map(str, range(200)), top_item])
    assert api.get_item_ids("/popular", k=9, exclude=exclude) == other_items


def test_similar_items_rank_neighbours_first_and_exclude_query_item(api):
    item_ids = api.get_item_ids("/similar/pan5", k=1000, seen="include")
    assert set(item_ids[:2]) == {"pan4", "pan6"}
    assert len(item_ids) == 39
    assert "pan5" not in item_ids


def test_session_predicts_next_item_and_reports_unknown_items(api):
    result = api.request_json("/session/next", {"items": ["tea3", "new", "tea4", 5], "k": 1})
    assert (result["items"][0]["item_id"], result["unknown_items"]) == ("tea5", ["new", "5"])


@pytest.mark.parametrize(("user_id", "expected_source"), [("u1", "model"), ("nobody", "popular")])
def test_rank_uses_recommend_model_and_returns_every_candidate(api, user_id, expected_source):
    known_items = api.get_item_ids(f"/recommend/{user_id}", k=40, seen="include")[::7]
    result = api.request_json(
        "/rank", {"user_id": user_id, "items": ["z", *known_items[::-1], "a,b", known_items[0]]}
    )
    item_ids = [item["item_id"] for item in result["items"]]
    scores = [item["score"] for item in result["items"]]
    assert (item_ids, result["unknown_items"]) == ([*known_items, "a,b", "z"], ["z", "a,b"])
    assert (result["source"], scores) == (expected_source, sorted(scores, reverse=True))
    assert set(result) == LIST_FIELDS | {"unknown_items"}
    assert api.get_item_ids("/rank", {"user_id": user_id, "items": []}) == []
    assert api.get_item_ids("/rank", {"user_id": user_id, "items": ["z"]}) == ["z"]


def test_predict_returns_409_without_ratings(api):
    response = api.post("/predict", json={"user_id": "u1", "items": ["tea1"]})
    assert (response.status_code, "no ratings" in response.json()["detail"]) == (409, True)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ('"available": null', "available"),
        ('"availble": false', "availble"),
        ('"attributes": {"a": {"b": 1}}', "attributes.a"),
        ('"attributes": {"a": [NaN]}', "attributes.a"),
        ('"attributes": {"a": "\\ud800"}', "attributes.a"),
        ('"attributes": {"a": 1' + "0" * 400 + "}", "attributes.a"),
    ],
)
def test_invalid_item_rejects_whole_batch(api, change, field):
    body = f'{{"items": [{{"item_id": "tea1", "available": false}}, {{"item_id": 1, {change}}}]}}'
    response = api.put("/items", content=body, headers=JSON_HEADERS)
    assert (response.status_code, response.json()["errors"][0]["field"]) == (
        422,
        f"items[1].{field}",
    )
    assert "tea1" in api.get_item_ids("/popular", k=40)


def test_batch_recommend_preserves_user_order(api):
    user_ids = ["u1", "nobody", "u0", "u1"]
    results = api.request_json("/recommend", {"user_ids": user_ids, "k": 4})["results"]
    assert [[item["item_id"] for item in result["items"]] for result in results] == [
        api.get_item_ids(f"/recommend/{user_id}", k=4) for user_id in user_ids
    ]
    assert api.request_json("/recommend", {"user_ids": []}) == {"results": []}


@pytest.mark.parametrize("user_id", ["a/b?c#d", "茶 %41", "x" * 256, "' OR 1=1 --", "a/"])
def test_ids_are_opaque(api, user_id):
    api.send_events("pan1", user_id=user_id)
    assert api.request_json(f"/recommend/{quote(user_id, safe='')}")["source"] == "model"


@pytest.mark.parametrize(
    ("path", "body", "expected_detail"),
    [
        ("/popular?k=0", None, "k: Input should be greater than or equal to 1"),
        ("/popular?k=1001", None, "k: Input should be less than or equal to 1000"),
        ("/popular?seen=no", None, "seen: Input should be 'auto', 'exclude' or 'include'"),
        ("/popular?kk=3", None, "kk: Extra inputs"),
        ("/recommend/a%00b", None, "user: control characters"),
        ("/similar/" + "x" * 257, None, "item: expected 1 to 256 characters"),
        ("/session/next", "{}", "body: give either items or session_id"),
        ("/session/next", '{"items": [1.5]}', "items[0]: expected text or a whole number"),
        ("/session/next", '{"items": [true]}', "items[0]: expected text or a whole number"),
        ("/session/next", '{"items": ["\\ud800"]}', "items[0]: expected UTF-8 text"),
        ("/session/next", '{"items": [], "\\ud800": 1}', "body: "),
        ("/session/next", '{"items": [], "k": NaN}', "k: "),
        ("/session/next", '{"items": [', "body: not valid JSON"),
        ("/recommend", "[]", "body: "),
        ("/events", '{"events": [{"item_id": "a"}]}', "events[0]: an event needs a user_id or"),
        ("/admin/retrain", '{"model": "nope"}', "there is no model 'nope'"),
        ("/admin/retrain", '{"set": {"epochs": 0}}', "setting epochs: "),
    ],
)
def test_invalid_input_returns_problem_with_field_name(api, path, body, expected_detail):
    response = api.request(
        "POST" if body else "GET", path, content=body, headers=JSON_HEADERS | ADMIN_HEADERS
    )
    assert (response.status_code, response.headers["content-type"]) == (
        422,
        "application/problem+json",
    )
    assert response.json()["detail"].startswith(expected_detail)


@pytest.mark.parametrize(
    "field",
    ['"rating": NaN', '"price": 1e999', '"timestamp": "soon"', '"timestamp": 1e30', '"x": 1'],
)
def test_invalid_event_rejects_whole_batch(api, field):
    user_id = uuid4().hex
    valid_fields = f'"user_id": "{user_id}", "item_id": "tea1"'
    response = api.post(
        "/events",
        content=f'{{"events": [{{{valid_fields}}}, {{{valid_fields}, {field}}}]}}',
        headers=JSON_HEADERS,
    )
    assert response.json()["errors"][0]["field"] == "events[1]." + field.split('"')[1]
    assert api.request_json(f"/recommend/{user_id}")["source"] == "popular"


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_status"),
    [
        ("GET", "/nowhere", None, 404),
        ("GET", "/recommend/u1%0A", None, 404),
        ("GET", "/events", None, 405),
        ("GET", "/admin/jobs/none", None, 404),
        ("POST", "/admin/models/none/activate", None, 404),
        pytest.param("POST", "/events", b" " * (2**24 + 1), 413, id="too large"),
        pytest.param("POST", "/events", b"[" * 10**5, 400, id="too deep"),
        pytest.param("POST", "/events", b'"\xff"', 400, id="not text"),
    ],
)
def test_client_errors_are_problem_documents(api, method, path, body, expected_status):
    response = api.request(method, path, content=body, headers=JSON_HEADERS | ADMIN_HEADERS)
    assert response.status_code == response.json()["status"] == expected_status


def test_form_body_error_names_json_content_type(api):
    assert "Content-Type: application/json" in api.post("/events", data={"a": 1}).json()["detail"]


@pytest.mark.parametrize(
    ("headers", "expected_statuses"),
    [
        ({}, (401, 401)),
        ({"X-API-Key": ""}, (401, 401)),
        ({"Authorization": "Bearer"}, (401, 401)),
        ({"X-API-Key": "é".encode()}, (401, 401)),
        ({"Authorization": f"Basic {ADMIN_KEY}"}, (401, 401)),
        ({"Authorization": f"bearer {API_KEY}"}, (200, 403)),
        ({"X-API-Key": ADMIN_KEY}, (200, 200)),
    ],
)
def test_status_depends_on_key_and_required_role(api, headers, expected_statuses):
    with httpx.Client(base_url=api.base_url, headers=headers, trust_env=False) as client:
        assert (
            client.get("/popular").status_code,
            client.get("/admin/models").status_code,
        ) == expected_statuses
        for path in ("/health", "/ready", "/docs", "/docs/assets/swagger-ui.css", "/openapi.json"):
            assert client.get(path).status_code == 200


def test_openapi_examples_are_accepted(api):
    paths = api.request_json("/openapi.json")["paths"]
    for path in ("/recommend", "/session/next", "/events", "/rank", "/items", "/users"):
        ((method, operation),) = paths[path].items()
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        assert api.request(method, path, json=schema["examples"][0]).status_code == 200
    options = [parameter["name"] for parameter in paths["/recommend/{user}"]["get"]["parameters"]]
    assert options[:4] == ["user", "k", "seen", "filter"]


def test_deeply_nested_and_oversized_bodies_are_rejected(api):
    assert (
        "nested too deeply" in api.post("/events", content="[" * 10**5, headers=JSON_HEADERS).text
    )
    with socket.create_connection(("127.0.0.1", api.base_url.port)) as client:
        request_head = f"POST /events HTTP/1.1\r\nHost: x\r\nX-API-Key: {API_KEY}\r\n"
        client.sendall(f"{request_head}Content-Length: {10**10}\r\n\r\n".encode())
        assert client.recv(12) == b"HTTP/1.1 413"
    assert (
        api.post("/events", content=iter([b" " * 2**20] * 17), headers=JSON_HEADERS).status_code
        == 413
    )


def test_unknown_fields_give_one_error_and_stalled_bodies_block_no_request(api):
    invalid_event = {"user_id": "u", "item_id": "a", **{f"x{index}": 1 for index in range(60)}}
    (error,) = api.post("/events", json={"events": [invalid_event] * 9}).json()["errors"]
    assert error["message"].startswith("too many fields: expected only user_id, item_id")
    request_head = (
        f"POST /events HTTP/1.1\r\nX-API-Key: {API_KEY}\r\nContent-Length: {2**24}\r\n\r\n"
    )
    with ExitStack() as stack:
        for _ in range(20):
            connection = socket.create_connection(("127.0.0.1", api.base_url.port))
            stack.enter_context(connection).sendall(request_head.encode())
        body = '{"events": []}' + " " * 2**20
        assert api.post("/events", content=body, headers=JSON_HEADERS).status_code == 200
