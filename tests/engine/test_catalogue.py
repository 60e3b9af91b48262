"""Updates of the in-memory catalogue and its TF-IDF index."""

import pytest

from engine.catalogue.catalogue import Catalogue
from tests.engine.test_rules import SHIRT, build_item, build_recommender, get_item_ids


def test_lists_are_unchanged_when_products_are_renumbered():
    shirts = (build_item(f"shirt-{size}", group="shirt") for size in "lm")
    recommender = build_recommender(["bag", SHIRT, "hat"], build_item("cap"), *shirts)
    assert get_item_ids(recommender) == "bag shirt-l hat cap"
    for revision in range(40):
        recommender.catalogue.update_items([build_item("cap", group=f"group-{revision}")])
        assert get_item_ids(recommender) == "bag shirt-l hat cap"
    assert len(recommender.catalogue.product_numbering.indices) < 20


def test_updated_index_has_the_cosines_of_the_tf_idf_vectors():
    catalogue = Catalogue()
    catalogue.update_items([build_item(n, name=f"tea type{n % 7} size{n % 3}") for n in range(100)])
    index = catalogue.tf_idf.full_index
    for name in ("iron pan", "iron wok"):
        catalogue.update_items([build_item(0, name=name), build_item(name, name=f"{name} tea")])
    catalogue.update_items([build_item(1)])
    assert catalogue.tf_idf.full_index is index
    is_current = index.rows >= 0
    assert sorted(index.rows[is_current]) == list(range(102))
    vectors = [catalogue.tf_idf.compute_vector(row) for row in range(102)]
    for row in (0, 1, 2, 101):
        expected = [
            sum(weight * vectors[other].get(term, 0) for term, weight in vectors[row].items())
            for other in index.rows[is_current]
        ]
        assert index.compute_cosines(row)[is_current] == pytest.approx(expected, abs=1e-6)


def test_empty_index_has_no_cosines():
    catalogue = Catalogue()
    catalogue.update_items([build_item("tea", name="green tea")])
    assert catalogue.tf_idf.build_index([]).compute_cosines(0).tolist() == []
