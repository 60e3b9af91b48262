"""The mapping between one pipeline's item indices and the rows of the catalogue."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import repeat

import numpy as np

from domain.arrays import Array, BoolArray, IntArray
from domain.items import is_group
from domain.timestamps import SECONDS_PER_DAY
from engine.catalogue.catalogue import Catalogue
from engine.catalogue.columns import Column
from engine.catalogue.text_similarity import InvertedIndex
from engine.eligibility import compute_eligibility, find_rows
from engine.pipeline import Pipeline

_NEW_ITEM_MAX_AGE_SECONDS = 14 * SECONDS_PER_DAY
_MAX_NEW_ITEM_COUNT = 500
_MAX_CACHED_ROW_COUNT = 2_000_000  # summed over a view's cached `Eligibility` values


class ItemIndexMap:
    """The part of a view that changes only when items are added or regrouped."""

    def __init__(self, pipeline: Pipeline, catalogue: Catalogue, item_references: IntArray) -> None:
        self._catalogue = catalogue
        row_products = np.append(catalogue.product_numbers, 0)  # not empty, even without rows
        self.item_products: IntArray = np.where(
            item_references < 0, ~item_references, row_products[item_references.clip(0)]
        )
        # Assigned in reverse, so that a product with several item indices gets the lowest.
        self._index_by_product = np.full(len(catalogue.product_numbering.indices), -1)
        self._index_by_product[self.item_products[::-1]] = np.arange(len(item_references))[::-1]
        rows = sorted(catalogue.group_id_by_row, key=catalogue.item_ids.__getitem__, reverse=True)
        self.variant_rows = np.array(rows, np.int64)
        indices = self._index_by_product[catalogue.product_numbers[self.variant_rows]].tolist()
        # From a variant's item id to the id under which the pipeline knows its product.
        self.aliases = {
            catalogue.item_ids[row]: pipeline.item_ids[index]
            for row, index in zip(rows, indices, strict=True)
            if index >= 0 and catalogue.item_ids[row] not in pipeline.item_index
        }

    @cached_property
    def group_rows(self) -> dict[int, list[int]]:
        """The rows of each group by product number, in ascending order of item id."""
        rows_by_product = defaultdict(list)
        for row in self.variant_rows[::-1].tolist():
            rows_by_product[self._catalogue.product_numbers.item(row)].append(row)
        return rows_by_product

    @cached_property
    def cold_items(self) -> IntArray:
        """The listed rows whose product the pipeline does not know, newest first."""
        catalogue = self._catalogue
        is_cold = catalogue.is_listed & (self._index_by_product[catalogue.product_numbers] < 0)
        sorted_rows = sorted(np.flatnonzero(is_cold).tolist(), key=catalogue.item_ids.__getitem__)
        rows = np.array(sorted_rows, np.int64)
        return rows[np.argsort(-catalogue.added_at[rows], kind="stable")]

    @cached_property
    def new_items(self) -> IntArray:
        """The recently added `cold_items`, which compete for the `new_share` of a page."""
        added_at = self._catalogue.added_at
        if not added_at.any():
            return np.empty(0, np.int64)
        is_recent = added_at[self.cold_items] > time.time() - _NEW_ITEM_MAX_AGE_SECONDS
        return self.cold_items[is_recent][:_MAX_NEW_ITEM_COUNT]


class CatalogueView:
    """The state that derives from both `pipeline` and `catalogue`."""

    def __init__(self, pipeline: Pipeline, catalogue: Catalogue) -> None:
        self.pipeline = pipeline
        self.catalogue = catalogue
        # For each item index its row or, for a group, the bitwise complement of its product number.
        self._item_references: IntArray = np.empty(0, np.int64)
        self._product_numbering = catalogue.product_numbering
        self._index_map_key: tuple[int, int] | None = None
        self._cache_revision: int | None = None
        self.refresh_view()

    def refresh_view(self) -> None:
        """Rebuild whatever a change of the catalogue or the pipeline has invalidated."""
        catalogue = self.catalogue
        if self._product_numbering is not catalogue.product_numbering:  # products were renumbered
            self._product_numbering = catalogue.product_numbering
            self._item_references = self._item_references[:0]
        if len(self._item_references) < len(self.pipeline.item_ids):
            self._add_item_references()
        index_map_key = (catalogue.structure_revision, len(self._item_references))
        if self._index_map_key != index_map_key:
            self.index_map = ItemIndexMap(self.pipeline, catalogue, self._item_references)
            self._index_map_key = index_map_key
            self._cache_revision = None
        if self._cache_revision != catalogue.revision:
            self._create_caches()
            self._cache_revision = catalogue.revision

    def get_item_indices(self, item_ids: Sequence[str]) -> IntArray:
        """Return the index of each of `item_ids`, or the pipeline's item count if it is unknown."""
        aliases = self.index_map.aliases
        item_index = self.pipeline.item_index
        product_ids = map(aliases.get, item_ids, item_ids, strict=False) if aliases else item_ids
        indices = map(item_index.get, product_ids, repeat(len(item_index)))
        return np.fromiter(indices, np.int64, len(item_ids))

    def has_item(self, item_id: str) -> bool:
        return item_id in self.pipeline.item_index or item_id in self.index_map.aliases

    def get_rows(self, item_ids: Sequence[str]) -> list[int]:
        return find_rows(self.catalogue, item_ids)

    def _add_item_references(self) -> None:
        catalogue = self.catalogue
        product_ids = self.pipeline.item_ids[len(self._item_references) :]
        catalogue.add_item_ids(product_id for product_id in product_ids if not is_group(product_id))
        references = [
            ~catalogue.product_numbering.indices[product_id]
            if is_group(product_id)
            else catalogue.row_by_item_id[product_id]
            for product_id in product_ids
        ]
        self._item_references = np.append(self._item_references, np.array(references, np.int64))

    def _create_caches(self) -> None:
        """Create the memoised methods, whose results are valid for one catalogue revision."""
        index_map = self.index_map
        cache_size = min(max(_MAX_CACHED_ROW_COUNT // (1 + len(self.catalogue)), 4), 1024)
        self.get_eligibility = lru_cache(cache_size)(
            partial(
                compute_eligibility, self.catalogue, index_map.item_products, index_map.variant_rows
            )
        )
        self.get_varying_product_mask = lru_cache(10)(self._compute_varying_product_mask)
        self.get_new_item_cosines = lru_cache(10_000)(self._compute_new_item_cosines)
        self._get_new_item_index = cache(self._build_new_item_index)

    def _compute_varying_product_mask(self, column: Column) -> BoolArray:
        """Return a mask [products] of the groups whose variants differ in `column`."""
        rows = self.index_map.variant_rows
        products = self.catalogue.product_numbers[rows]
        codes = column.first_codes[rows]
        product_count = len(self.catalogue.product_numbering.indices)
        reference_codes = np.zeros(product_count, np.int64)
        reference_codes[products] = codes
        varying_products = products[codes != reference_codes[products]]
        return np.bincount(varying_products, minlength=product_count) > 0

    def _build_new_item_index(self) -> InvertedIndex:
        return self.catalogue.tf_idf.build_index(self.index_map.new_items.tolist())

    def _compute_new_item_cosines(self, row: int) -> Array:
        """Return the TF-IDF cosine of `row` with each of `index_map.new_items`."""
        return self._get_new_item_index().compute_cosines(row)
