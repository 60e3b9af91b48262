"""The catalogue's position in its sequence of changes, and the detection of a rewind."""

from typing import NamedTuple

from sqlalchemy import Connection, select

from storage.database.schema import CATALOGUE_TOKEN_LENGTH, state


class CataloguePosition(NamedTuple):
    serial: int = 0
    history: str = ""  # the random tokens of the latest changes, newest first

    def descends_from(self, earlier: CataloguePosition) -> bool:
        """Return False after a rewind past `earlier`, or if `history` no longer reaches it."""
        offset = (self.serial - earlier.serial) * CATALOGUE_TOKEN_LENGTH
        token = earlier.history[:CATALOGUE_TOKEN_LENGTH]
        return offset >= 0 and self.history[offset:].startswith(token)


def read_catalogue_position(connection: Connection) -> CataloguePosition:
    query = select(state.c.catalogue_serial, state.c.catalogue_history)
    return CataloguePosition(*connection.execute(query).one())
