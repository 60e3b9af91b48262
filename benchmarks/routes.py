"""The uncached latency of each route and command for a single client, in milliseconds.

It runs on a copy of a home directory, which needs an active version and integer user and item ids.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx

from benchmarks.harness import Environment, build_environment, run_command, serve_nextpick
from tests.support.service import API_KEY

MODELS = ("dccf", "deep-ngcf", "clsr-gnn", "a-coupledcf", "twd-gnn", "bpr", "lightgcn")
USER_IDS = {"a trained user": "7", "1 event": "u1", "20 events": "u20", "50,000 events": "u50000"}
type LabelledCalls = Iterator[tuple[str, Callable[[], httpx.Response]]]


def build_events_body(user_id: str, event_count: int, item_ids: list[str]) -> dict[str, object]:
    events = [
        {"user_id": user_id, "item_id": item_ids[index % len(item_ids)], "rating": 3 + index % 3}
        for index in range(event_count)
    ]
    return {"events": events}


def iterate_read_calls(client: httpx.Client, item_ids: list[str]) -> LabelledCalls:
    def bind_post(path: str, **body: object) -> Callable[[], httpx.Response]:
        return partial(client.post, path, json=body)

    can_predict = client.post("/predict", json={"user_id": "7", "items": item_ids[:1]}).is_success
    for label, user_id in USER_IDS.items():
        yield f"/recommend, {label}", partial(client.get, f"/recommend/{user_id}")
        for path in ["/rank", "/predict"] if can_predict else ["/rank"]:
            for size in (10, 1000):
                call = bind_post(path, user_id=user_id, items=item_ids[:size])
                yield f"{path} of {size:,}, {label}", call
    yield "/recommend, only attributes", partial(client.get, "/recommend/cold-start")
    yield "/recommend, k=1,000", partial(client.get, "/recommend/7?k=1000")
    yield "/recommend, 1,000 excluded", bind_post("/recommend", user_ids=["7"], exclude=item_ids)
    user_ids = list(range(1000))
    for k in (10, 1000):
        yield f"/recommend, 1,000 users, k={k:,}", bind_post("/recommend", user_ids=user_ids, k=k)
        yield f"/similar, k={k:,}", partial(client.get, f"/similar/{item_ids[5]}?k={k}")
        yield f"/popular, k={k:,}", partial(client.get, f"/popular?k={k}")
    for size in (1, 1000):
        yield f"/session/next of {size:,}", bind_post("/session/next", items=item_ids[:size])
    call = bind_post("/session/next", items=item_ids[:3], user_id="u50000")
    yield "/session/next, 50,000 events", call
    for path in ("/health", "/ready", "/admin/models"):
        yield path, partial(client.get, path)


def iterate_write_calls(client: httpx.Client, item_ids: list[str]) -> LabelledCalls:
    def put_records(kind: str, size: int) -> httpx.Response:
        changes = [{f"{kind}_id": n, "attributes": {"at": time.time()}} for n in range(size)]
        return client.put(f"/{kind}s", json={f"{kind}s": changes})

    for size in (1, 1000):
        body = build_events_body("writer", size, item_ids)
        yield f"POST /events of {size:,}", partial(client.post, "/events", json=body)
        for kind in ("item", "user"):
            yield f"PUT /{kind}s of {size:,}", partial(put_records, kind, size)


def iterate_fold_in_calls(client: httpx.Client, item_ids: list[str], model: str) -> LabelledCalls:
    post_path = {"twd-gnn": "/predict", "clsr-gnn": "/session/next"}.get(model)
    for label in ("20 events", "50,000 events"):
        if post_path:
            body = {"user_id": USER_IDS[label], "items": item_ids[:10]}
            yield f"{model}, {label}", partial(client.post, post_path, json=body)
        else:
            yield f"{model}, {label}", partial(client.get, f"/recommend/{USER_IDS[label]}")


def print_latency(label: str, call: Callable[[], object], call_count: int = 7) -> None:
    latencies = []
    for _ in range(call_count):
        start_time = time.perf_counter()
        call()
        latencies.append(time.perf_counter() - start_time)
    print(f"{1000 * median(latencies):9.1f}  {label}", flush=True)


def require_success(response: httpx.Response) -> None:
    if response.status_code != 409:  # /predict returns 409 for a log without ratings.
        response.raise_for_status()


def measure_commands(env: Environment, export_directory: Path) -> None:
    import_torch = partial(subprocess.check_call, [sys.executable, "-c", "import torch"], env=env)
    print_latency("python -c 'import torch'", import_torch, 3)
    print_latency("nextpick --help", partial(run_command, env, "--help"), 3)
    print_latency("nextpick models list", partial(run_command, env, "models", "list"), 3)
    export_models = partial(run_command, env, "models", "export", export_directory)
    print_latency("nextpick models export", export_models, 1)


def measure_routes(env: Environment, models: tuple[str, ...]) -> None:
    """Time every route, then the fold-in of each of `models` after one epoch of training."""
    start_time = time.perf_counter()
    with (
        serve_nextpick(env) as url,
        httpx.Client(
            base_url=url,
            headers={"X-API-Key": API_KEY},
            event_hooks={"response": [require_success]},
            trust_env=False,
            timeout=60,
        ) as client,
    ):
        client.get("/ready")
        print(f"{1000 * (time.perf_counter() - start_time):9.1f}  nextpick serve, until ready")
        item_ids = [item["item_id"] for item in client.get("/popular?k=1000").json()["items"]]
        for user_id, event_count in [("u1", 1), ("u20", 20), *[("u50000", 10_000)] * 5]:
            client.post("/events", json=build_events_body(user_id, event_count, item_ids))
        cold_start_user = {"user_id": "cold-start", "attributes": {"gender": "F", "age": 25}}
        client.put("/users", json={"users": [cold_start_user]})
        for iterate_calls in (iterate_read_calls, iterate_write_calls):
            for label, call in iterate_calls(client, item_ids):
                print_latency(label, call)
        for model in models:
            run_command(env, "train", "--model", model, "--set", "epochs=1", "--force")
            for label, call in iterate_fold_in_calls(client, item_ids, model):
                print_latency(label, call)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path)
    parser.add_argument("--each-model", action="store_true", help="also time each model's fold-in")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        home = shutil.copytree(options.home, Path(directory, "home"))
        env = build_environment(home=home, admin_key=API_KEY, cache_seconds=0)
        measure_commands(env, Path(directory, "export"))
        measure_routes(env, MODELS if options.each_model else ())


if __name__ == "__main__":
    main()
