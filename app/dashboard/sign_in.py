"""Dashboard sign-in, sign-out and protection against cross-site request forgery."""

from hmac import compare_digest

from fastapi import APIRouter, HTTPException, Request, Response

from app.auth import tokens
from app.auth.keys import Keyring
from app.dashboard.pages import Form, redirect_to, render_page
from app.http.auth_middleware import is_local_request
from app.serving.worker import get_worker
from storage.repositories import sign_outs

router = APIRouter(prefix="/dashboard")

_COOKIE_NAME = "nextpick"


class SignedOutError(Exception):
    """The request has neither a valid session cookie nor the admin key."""


async def reject_cross_site_request(request: Request) -> None:
    """Check the Sec-Fetch-Site or Origin header of `request`, which no page can forge."""
    if request.method == "GET":
        return
    if fetch_site := request.headers.get("sec-fetch-site"):
        is_same_origin = fetch_site == "same-origin"
    else:  # browsers omit Sec-Fetch-Site over plain HTTP to a remote host
        origin = request.headers.get("origin", "")
        is_same_origin = origin.partition("://")[2] == request.headers.get("host", "no host")
    if not is_same_origin:
        raise HTTPException(403, "this form was not sent from the dashboard")


def require_admin(request: Request) -> None:
    token = _decode_cookie(request)
    if token and not sign_outs.is_signed_out(get_worker(request).database, token.token_id):
        request.scope["role"] = "admin"
    if request.scope["role"] != "admin":
        raise SignedOutError


def render_sign_in_page(request: Request, _error: Exception) -> Response:
    return render_page(request, "sign_in", 200 if request.url.path == "/" else 401)


@router.post("/sign-in")
async def sign_in_with_key(request: Request, form: Form) -> Response:
    submitted_key = form.get("key", "").encode()
    for key in _get_admin_keys(request):
        if compare_digest(submitted_key, key.encode()):
            return _start_session(request, tokens.create_token(key))
    return render_page(request, "sign_in", 401, error="That is not the admin key.")


@router.get("/sign-in")
def sign_in_with_link(request: Request, ticket: str = "") -> Response:
    """Accept `ticket` only locally and until the next sign-out, since the link may be logged."""
    token = tokens.decode_token(ticket, "link", _get_admin_keys(request))
    if (
        token
        and is_local_request(request.scope, dict(request.scope["headers"]))
        and not sign_outs.has_sign_out_since(get_worker(request).database, token.issued_at)
    ):
        return _start_session(request, token)
    return render_page(
        request, "sign_in", 401, error="That link has expired, or is for another machine."
    )


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    if token := _decode_cookie(request):
        lifetime_seconds = max(tokens.LIFETIME_SECONDS.values())
        sign_outs.record_sign_out(get_worker(request).database, token.token_id, lifetime_seconds)
    response = redirect_to("/")
    response.delete_cookie(_COOKIE_NAME)
    return response


def _start_session(request: Request, token: tokens.Token) -> Response:
    response = redirect_to("/")
    response.set_cookie(
        _COOKIE_NAME,
        tokens.encode_token(token, "cookie"),
        tokens.LIFETIME_SECONDS["cookie"],
        secure=request.headers.get("origin", "").startswith("https:"),
        httponly=True,
    )
    return response


def _decode_cookie(request: Request) -> tokens.Token | None:
    cookie = request.cookies.get(_COOKIE_NAME, "")
    return tokens.decode_token(cookie, "cookie", _get_admin_keys(request))


def _get_admin_keys(request: Request) -> list[str]:
    keyring: Keyring = request.app.state.keys
    return keyring.read_admin_keys()
