from app.serving.requests import resolve_options
from domain.items import Item
from engine.catalogue.catalogue import Catalogue


def test_exclude_is_split_at_commas_unless_value_is_an_item_id():
    catalogue = Catalogue()
    catalogue.update_items([Item("a,b")])
    resolved = resolve_options({"exclude": ["a,b", "tea,mug", "unknown"]}, {}, catalogue)
    assert resolved.options["exclude"] == ["a,b", "tea", "mug", "unknown"]
