"""The dashboard sessions that were ended before their tokens expired."""

import time

from sqlalchemy import ColumnElement, exists, select

from storage.database import Database
from storage.database.schema import sign_outs


def record_sign_out(database: Database, token_id: str, retention_seconds: float) -> None:
    """Also delete the records that are older than `retention_seconds`."""
    now = time.time()
    insertion = database.build_insert(sign_outs).values(token_id=token_id, signed_out_at=now)
    is_expired = sign_outs.c.signed_out_at < now - retention_seconds
    with database.begin_write() as connection:
        connection.execute(sign_outs.delete().where(is_expired))
        connection.execute(insertion.on_conflict_do_nothing())


def is_signed_out(database: Database, token_id: str) -> bool:
    return _has_record(database, sign_outs.c.token_id == token_id)


def has_sign_out_since(database: Database, timestamp: float) -> bool:
    return _has_record(database, sign_outs.c.signed_out_at >= timestamp)


def _has_record(database: Database, condition: ColumnElement[bool]) -> bool:
    with database.open_connection() as connection:
        return bool(connection.scalar(select(exists().where(condition))))
