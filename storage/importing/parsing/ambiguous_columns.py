"""Detection of event columns that have a field's default name but contain other data."""

from collections.abc import Mapping, Sequence

from storage.errors import BadFileError
from storage.importing.parsing.column_names import FieldMapper, normalise_column_name
from storage.importing.parsing.table import Cell, Table

_OWNER_FIELDS = ("user_id", "anonymous_id", "order_id", "session_id")
_DEFAULT_CONFLICT_RATE = 0.5  # when no key repeats


def resolve_event_columns(table: Table, mapper: FieldMapper) -> dict[str, int]:
    """Return each field's column index, after checking the default matches against their cells."""
    indices = mapper.require_columns(table.name, table.header)
    overrides = mapper.column_overrides
    if "item_id" not in overrides:
        _reject_line_number_column(table, mapper, indices)
    if "name" not in overrides and _is_user_name_column(table, indices):
        del indices["name"]
    if "value" not in overrides and _is_value_column_text(table, indices):
        del indices["value"]
    if "type" not in overrides and _is_product_type_column(table, indices):
        table.notes.add("if its type is the product's, not the event's, --map category=type")
    return indices


def is_zero_guest_id(table: Table, indices: Mapping[str, int]) -> bool:
    """Return whether `table` resembles a WooCommerce export, in which every guest has the id 0."""
    if "user_id" not in indices:
        return False
    has_billing_column = any("billing" in normalise_column_name(name) for name in table.header)
    is_customer_column = _get_column_name(table, indices, "user_id").startswith("customer")
    return has_billing_column or (is_customer_column and "status" in indices)


def _reject_line_number_column(
    table: Table, mapper: FieldMapper, indices: Mapping[str, int]
) -> None:
    """Raise `BadFileError` if `item_id` may number order lines, as in WooCommerce and Magento."""
    if "order_id" not in indices or _get_column_name(table, indices, "item_id") != "itemid":
        return
    index = indices["item_id"]
    other_columns = [*table.header[:index], "", *table.header[index + 1 :]]
    other_index = mapper.find_columns(other_columns).get("item_id")
    if other_index is None or other_index == indices.get("name"):
        return
    is_unique = not _count_repeats(_sample_column(table, index))
    if is_unique and _count_repeats(_sample_column(table, other_index)):
        name = table.header[index]
        raise BadFileError(
            f"{table.name}: {name!r} does not repeat, so it may number the orders' lines; select "
            f"the item with --map 'item_id={table.header[other_index]}' or --map 'item_id={name}'"
        )


def _is_user_name_column(table: Table, indices: Mapping[str, int]) -> bool:
    """Return whether a column named `name` or `title` depends on the user rather than the item."""
    if _get_column_name(table, indices, "name") not in ("name", "title"):
        return False
    owner_field = next(field for field in _OWNER_FIELDS if field in indices)
    names = _sample_column(table, indices["name"])
    item_rate = _compute_conflict_rate(_sample_column(table, indices["item_id"]), names)
    owner_rate = _compute_conflict_rate(_sample_column(table, indices[owner_field]), names)
    return item_rate > min(owner_rate, _DEFAULT_CONFLICT_RATE)


def _is_product_type_column(table: Table, indices: Mapping[str, int]) -> bool:
    """Return whether a column of order lines named `type` could be the product type."""
    if "order_id" not in indices or _get_column_name(table, indices, "type") != "type":
        return False
    types = _sample_column(table, indices["type"])
    item_ids = _sample_column(table, indices["item_id"])
    return len(set(types)) > 1 and not _compute_conflict_rate(item_ids, types)


def _is_value_column_text(table: Table, indices: Mapping[str, int]) -> bool:
    """Return whether the column found for `value` is mostly text, such as a weight of "2 kg"."""
    if "value" not in indices or _get_column_name(table, indices, "value").endswith("value"):
        return False
    cells = [*filter(None, _sample_column(table, indices["value"]))]
    return 2 * sum(any(map(str.isalpha, cell)) for cell in cells) > len(cells)


def _get_column_name(table: Table, indices: Mapping[str, int], field: str) -> str:
    """Return the normalised name of the column of `field`, or "" if it has none."""
    return normalise_column_name(table.header[indices[field]]) if field in indices else ""


def _sample_column(table: Table, index: int) -> Sequence[Cell]:
    batch = next(table.iterate_batches(), None)
    return batch.columns[index] if batch and batch.line_numbers else ()


def _count_repeats(cells: Sequence[Cell]) -> int:
    values = [*filter(None, cells)]
    return len(values) - len(set(values))


def _compute_conflict_rate(keys: Sequence[Cell], values: Sequence[Cell]) -> float:
    """Return the fraction of the repeated `keys` that occur with a new one of `values`."""
    pairs = [pair for pair in zip(keys, values, strict=True) if all(pair)]
    repeated_key_count = _count_repeats([key for key, _ in pairs])
    if not repeated_key_count:
        return _DEFAULT_CONFLICT_RATE
    return 1 - (len(pairs) - len(set(pairs))) / repeated_key_count
