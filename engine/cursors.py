"""Pagination cursors. A cursor holds a hash of each item served, so any worker can continue it."""

from base64 import b64decode, urlsafe_b64encode
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from engine.catalogue.catalogue import Catalogue

MAX_CURSOR_DEPTH = 1000  # items; such a cursor has 6,700 characters, which fits in a URL
_HASH_BYTES = 5
_CHECKSUM_BYTES = 3
_HASH_DTYPE = f"S{_HASH_BYTES}"


def decode_cursor(cursor: str) -> bytes:
    """Return the concatenated item hashes in `cursor`, or raise ValueError."""
    try:
        data = b64decode(cursor + "=" * (-len(cursor) % 4), "-_", validate=True)
    except ValueError:
        data = b""
    hashes = data[:-_CHECKSUM_BYTES]
    item_count, remainder = divmod(len(hashes), _HASH_BYTES)
    if data != _append_checksum(hashes) or remainder or item_count > MAX_CURSOR_DEPTH:
        raise ValueError("expected the next_cursor of an earlier page, unchanged")
    return hashes


def encode_cursor(previous_hashes: bytes, item_ids: Iterable[str]) -> str | None:
    """Return the cursor that follows a page of `item_ids`, or None at `MAX_CURSOR_DEPTH`."""
    hashes = previous_hashes + _hash_item_ids(item_ids)
    if len(hashes) >= MAX_CURSOR_DEPTH * _HASH_BYTES:
        return None
    return urlsafe_b64encode(_append_checksum(hashes)).rstrip(b"=").decode()


class CursorReader:
    """Maps the hashes in a cursor back to the item ids of `catalogue`."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._row_hashes = np.empty(0, _HASH_DTYPE)
        self._sorted_rows = np.empty(0, np.int64)

    def find_item_ids(self, hashes: bytes) -> list[str]:
        item_ids = self._catalogue.item_ids
        if not (hashes and item_ids):
            return []
        if added_ids := item_ids[len(self._row_hashes) :]:
            added_hashes = np.frombuffer(_hash_item_ids(added_ids), _HASH_DTYPE)
            self._row_hashes = np.append(self._row_hashes, added_hashes)
            self._sorted_rows = self._row_hashes.argsort()
        cursor_hashes = np.frombuffer(hashes, _HASH_DTYPE)
        indices = self._row_hashes.searchsorted(cursor_hashes, sorter=self._sorted_rows)
        rows = self._sorted_rows[indices.clip(max=len(item_ids) - 1)]
        return [item_ids[row] for row in rows[self._row_hashes[rows] == cursor_hashes].tolist()]


def _hash_item_ids(item_ids: Iterable[str]) -> bytes:
    return b"".join(
        [blake2b(item_id.encode(), digest_size=_HASH_BYTES).digest() for item_id in item_ids]
    )


def _append_checksum(hashes: bytes) -> bytes:
    return hashes + blake2b(hashes, digest_size=_CHECKSUM_BYTES).digest()
