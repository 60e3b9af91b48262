"""Removes the stale copies of erased rows from the database's file, in the background."""

import time

from domain.timestamps import SECONDS_PER_DAY
from storage.database import Database
from storage.privacy.erasure_journal import get_erasure_marker


class ErasureScrubber:
    """Makes one pass over the file after each erasure, and a daily one once any erasure exists.

    The daily pass covers a page that a concurrent write renumbered into the finished range.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._pass_marker: object = None
        self._next_page = 0  # 0 between passes

    def scrub_next_pages(self) -> None:
        """Continue the current pass, or start one if it is due."""
        if self._next_page:
            self._next_page = self._database.scrub_pages(self._next_page)
            return
        erasure_count, last_erased_at = get_erasure_marker(self._database)
        marker = (erasure_count, last_erased_at, time.time() // SECONDS_PER_DAY)
        if erasure_count and marker != self._pass_marker:
            self._next_page = self._database.scrub_pages()
            self._pass_marker = marker
