"""Reverts an import's changes to items and users. It requires an exclusive transaction."""

from itertools import batched

from sqlalchemy import Column, Connection, select

from storage.database import Database
from storage.database.schema import items, users
from storage.identity.attribute_provenance import has_import, revert_import
from storage.repositories import catalogue
from storage.repositories.events import update_revisions
from storage.repositories.users import is_unused_user


def undo_item_changes(database: Database, connection: Connection, import_id: int) -> int:
    """Revert `import_id`, whose events must already be deleted. Return the changed item count."""
    changed_count = 0
    item_ids = _find_asserted_ids(connection, items.c.item_id, import_id)
    for batch in batched(item_ids, catalogue.BATCH_SIZE, strict=False):
        before = catalogue.read_item_records(database, connection, batch)
        after = {item_id: revert_import(record, import_id) for item_id, record in before.items()}
        changed_count += catalogue.write_item_records(database, connection, before, after, {})
    catalogue.refresh_withdrawn_items(connection)
    return changed_count


def undo_user_changes(database: Database, connection: Connection, import_id: int) -> int:
    """Revert `import_id`. Return the number of users whose attributes changed."""
    if not (user_ids := _find_asserted_ids(connection, users.c.user_id, import_id)):
        return 0
    # This also locks the rows.
    keys = update_revisions(database, connection, users.c.user_id, {*user_ids}).values()
    before = catalogue.read_user_records(database, connection, keys)
    after = {key: revert_import(record, import_id) for key, record in before.items()}
    changed_count = catalogue.write_user_records(connection, before, after)
    deletion = users.delete().where(database.match_ids(users.c.key), is_unused_user())
    connection.execute(deletion, {"ids": [*keys]})
    return changed_count


def _find_asserted_ids(connection: Connection, id_column: Column[str], import_id: int) -> list[str]:
    histories = id_column.table.c.undo
    statement = select(id_column, histories).where(histories.is_not(None))
    rows = connection.execute(statement.execution_options(yield_per=catalogue.BATCH_SIZE))
    return [row_id for row_id, row_histories in rows if has_import(row_histories, import_id)]
