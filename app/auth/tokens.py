"""The signed tokens that a browser holds instead of the admin key.

A token is signed with the key that was used to sign in, so retiring that key invalidates it.
"""

import hashlib
import secrets
import time
from contextlib import suppress
from typing import Literal, NamedTuple

from itsdangerous import BadData, URLSafeTimedSerializer

Purpose = Literal["link", "cookie"]
LIFETIME_SECONDS: dict[Purpose, int] = {"link": 3600, "cookie": 12 * 3600}


class Token(NamedTuple):
    token_id: str  # a session inherits that of its link
    issued_at: float
    key: str  # the admin key that signs it; not part of the payload


def create_token(key: str) -> Token:
    return Token(secrets.token_urlsafe(12), time.time(), key)


def encode_token(token: Token, purpose: Purpose) -> str:
    return _create_serializer(token.key, purpose).dumps([token.token_id, token.issued_at])


def decode_token(text: str, purpose: Purpose, keys: list[str]) -> Token | None:
    """Return None unless one of `keys` signed `text` for `purpose`, within its lifetime."""
    for key in keys:
        with suppress(BadData):
            serializer = _create_serializer(key, purpose)
            token_id, issued_at = serializer.loads(text, max_age=LIFETIME_SECONDS[purpose])
            return Token(token_id, issued_at, key)
    return None


def _create_serializer(key: str, purpose: Purpose) -> URLSafeTimedSerializer:
    signer_options = {"key_derivation": "hmac", "digest_method": hashlib.sha256}
    return URLSafeTimedSerializer(key, salt=purpose, signer_kwargs=signer_options)
