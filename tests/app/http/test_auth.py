"""Each route requires the role that its router declares, and is denied without a declaration."""

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from app.auth.keys import Keyring
from app.http.api import ROUTERS
from app.http.auth_middleware import AuthMiddleware
from app.http.route_classes import RoleRouter
from app.settings import Settings

KEYS = ("", "api-key", "admin-key")


def get_empty_body():
    return {}


@pytest.fixture
def get_statuses(tmp_path):
    """Return a function that gives a request's status with no key, the API key and the admin's."""

    def get_statuses(path, method="GET", trust_local=False):
        app = FastAPI()
        routers = [RoleRouter(role=role) for role in ("public", "api", "admin")]
        for router in routers:
            router.get(f"/{router.role}")(get_empty_body)
            app.router.routes += router.routes
        routers[0].get("/admin{suffix:path}")(get_empty_body)  # overlaps the earlier /admin
        app.router.routes.append(routers[0].routes[-1])
        keyring = Keyring(Settings(home=tmp_path, api_key="api-key", admin_key="admin-key"))
        app.add_middleware(AuthMiddleware, keyring, app.routes, routers, trust_local=trust_local)
        app.get("/undeclared")(get_empty_body)
        client = TestClient(app, base_url="http://localhost", client=("127.0.0.1", 1))
        return [
            client.request(method, path, headers={"X-API-Key": key}).status_code for key in KEYS
        ]

    return get_statuses


@pytest.mark.parametrize(
    ("path", "expected_statuses"),
    [
        ("/public", [200, 200, 200]),
        ("/api", [401, 200, 200]),
        ("/admin", [401, 403, 200]),
        ("/undeclared", [403, 403, 403]),
        ("/missing", [401, 404, 404]),
    ],
)
def test_route_requires_declared_role(get_statuses, path, expected_statuses):
    assert get_statuses(path) == expected_statuses


def test_wrong_method_requires_key_unless_route_is_public(get_statuses):
    assert get_statuses("/public", "POST") == [405, 405, 405]
    assert get_statuses("/api", "POST") == [401, 405, 405]


def test_trusted_local_caller_gets_only_api_role(get_statuses):
    paths = ("/api", "/admin", "/undeclared")
    assert [get_statuses(path, trust_local=True)[0] for path in paths] == [200, 401, 403]


def test_routers_declare_documented_roles():
    for router in ROUTERS:
        for route in router.routes:
            expected_role = "api"
            if route.path in ("/health", "/ready"):
                expected_role = "public"
            elif route.path.startswith(("/admin/", "/users/")):
                expected_role = "api" if route.path.endswith("/merge") else "admin"
            assert router.role == expected_role, route.path
