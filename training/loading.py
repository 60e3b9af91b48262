"""Reads the event log and the catalogue into a `Dataset`."""

from domain.build import SOURCE_COLUMNS, build_dataset, encode_events
from domain.dataset import Dataset
from domain.items import map_variants_to_products
from storage.database import Database
from storage.repositories import catalogue
from storage.repositories.histories import get_log_position, stream_columns
from training.fit.errors import InvalidTrainingRequestError
from training.fit.memory import require_memory

_BYTES_PER_EVENT = 3 * 8 * 8  # three copies of eight columns: as read, concatenated and sorted


def load_dataset(database: Database, reference: Dataset | None = None) -> Dataset:
    """Load every event that is not future-dated.

    Feedback, groups and attributes are interpreted as in `reference`, or else inferred.
    """
    event_count, _ = get_log_position(database)
    require_memory("reading the log", _BYTES_PER_EVENT * event_count)
    items = catalogue.read_all_items(database)
    product_by_item = map_variants_to_products(items)
    if reference:
        product_by_item |= reference.product_by_item
    events = encode_events(stream_columns(database, SOURCE_COLUMNS), product_by_item)
    if events is None and event_count:
        raise InvalidTrainingRequestError(
            f"no training data: all {event_count:,} events have a timestamp in the future; "
            "check their unit, their time zone and this machine's clock"
        )
    if events is None:
        raise InvalidTrainingRequestError(
            "there are no events yet: load some with `nextpick import FILE`"
        )
    with database.open_connection() as connection:
        user_attributes = catalogue.read_user_attributes(database, connection)
    return build_dataset(events, items, user_attributes, reference)
