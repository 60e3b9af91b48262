"""Catalogue items and products.

A product is the unit that models learn and lists rank: a single item, or a group of variants.
"""

from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

from domain.attributes import Attributes, normalise_attribute_name

_GROUP_PREFIX = "\x1f"  # ids contain no control character, so item and group ids cannot collide
_DISPLAY_NAME_ATTRIBUTES = (
    "name",
    "title",
    "productname",
    "producttitle",
    "itemname",
    "booktitle",
    "description",
)
_MAX_DISPLAY_NAME_LENGTH = 80


class Item(NamedTuple):
    """An entry of the catalogue."""

    item_id: str
    is_available: bool = True
    attributes: Attributes = MappingProxyType({})
    group_id: str | None = None
    added_at: float | None = None  # seconds since 1970


def get_product_id(item_id: str, group_id: str | None) -> str:
    """Return the product id of the item `item_id`, which is a variant if it has a `group_id`."""
    return item_id if group_id is None else _GROUP_PREFIX + group_id


def is_group(product_id: str) -> bool:
    return product_id.startswith(_GROUP_PREFIX)


def map_variants_to_products(items: Sequence[Item]) -> dict[str, str]:
    """Return the product id, by item id, of each of `items` that is in a group."""
    return {
        item.item_id: get_product_id(item.item_id, item.group_id)
        for item in items
        if item.group_id is not None
    }


def select_representatives(items: Sequence[Item]) -> dict[str, Item]:
    """Return each product's first variant in `items` that has attributes, or else its last."""
    representatives: dict[str, Item] = {}
    for item in items:
        product_id = get_product_id(item.item_id, item.group_id)
        if product_id not in representatives or not representatives[product_id].attributes:
            representatives[product_id] = item
    return representatives


def get_display_name(attributes: Attributes) -> str | None:
    """Return the truncated name or title in `attributes`, or None if there is none."""
    values = {normalise_attribute_name(name): value for name, value in attributes.items()}
    value = next(filter(None, map(values.get, _DISPLAY_NAME_ATTRIBUTES)), None)
    if value is None:
        return None
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text[:_MAX_DISPLAY_NAME_LENGTH]
