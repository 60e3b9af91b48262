"""An approximate nearest-neighbour (ANN) index for maximum inner product search, using faiss."""

import math
import sys
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from domain.arrays import Array, IntArray, encode_pairs
from models.base.serializable import Serializable
from models.ops.topk import Exclusions, TopK

MIN_INDEXED_ITEM_COUNT = 100_000  # From this size, exhaustive scoring dominates a request's cost.
_MIN_RECALL = 0.99  # On the sample queries, which leaves a margin for 98% on other queries.
_TUNING_K = 20
_MAX_PROBED_FRACTION = 0.25  # Of the cells. Above it, exhaustive scoring is faster.
_MAX_FETCH_COUNT = 2048


def has_faiss() -> bool:
    """Return whether faiss is usable. On macOS, loading its OpenMP beside torch's aborts."""
    return sys.platform != "darwin" and find_spec("faiss") is not None


class ItemIndex(Serializable):
    """An inverted file index: a query probes only its nearest cells. The scores are exact."""

    def build_index(self, vectors: Array, queries: Array) -> None:
        """Index `vectors`, with the lowest probe count that reaches `_MIN_RECALL` on `queries`.

        The index stays empty if that takes more than `_MAX_PROBED_FRACTION` of the cells.
        """
        import faiss

        item_count, dimension = vectors.shape
        cell_count = 4 * math.isqrt(item_count)
        metric = faiss.METRIC_INNER_PRODUCT
        index = faiss.index_factory(dimension, f"IVF{cell_count},Flat", metric)
        index.cp.niter = 8
        index.cp.min_points_per_centroid = 1
        index.cp.max_points_per_centroid = 48
        index.train(vectors)
        index.add(vectors)
        k = min(_TUNING_K, item_count)
        # Recall is measured on scores, so that an item tied with the k-th one counts as a hit.
        last_scores = faiss.knn(queries, vectors, k, metric)[0][:, -1:]
        min_scores = last_scores - 1e-5 * np.abs(last_scores)
        index.nprobe = 4
        while index.nprobe <= _MAX_PROBED_FRACTION * cell_count:
            if (index.search(queries, k)[0] >= min_scores).mean() >= _MIN_RECALL:
                self.tables = {"faiss": faiss.serialize_index(index)}
                return
            index.nprobe = math.ceil(index.nprobe * 1.4)

    @cached_property
    def _is_faiss_installed(self) -> bool:
        return has_faiss()

    @property
    def is_usable(self) -> bool:
        return bool(self.tables) and self._is_faiss_installed

    @cached_property
    def _index(self) -> Any:
        """The faiss index, read without a copy so that workers share the memory-mapped file."""
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        buffer = self.tables["faiss"]
        return faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(buffer), buffer.size))

    def search_items(self, queries: Array, k: int, exclusions: Exclusions) -> TopK:
        """Return the top `k` items outside `exclusions`. An incomplete row is padded with -1."""
        import faiss

        index = self._index
        excluded_pairs, unavailable_items = exclusions
        # Fewer eligible items, or a larger k, spread the results over more cells.
        eligible_count = max(index.ntotal - len(unavailable_items), 1)
        probe_factor = index.ntotal / eligible_count * max(k / _TUNING_K, 1) ** 0.5
        probe_count = math.ceil(index.nprobe * probe_factor)
        if probe_count > _MAX_PROBED_FRACTION * index.nlist or k > _MAX_FETCH_COUNT:
            return np.full((len(queries), k), -1), np.zeros((len(queries), k), np.float32)
        selector = self._get_selector(unavailable_items) if len(unavailable_items) else None
        max_excluded_count = int(np.bincount(excluded_pairs[0]).max(initial=0))
        fetch_count = min(k + max_excluded_count, _MAX_FETCH_COUNT)
        parameters = faiss.SearchParametersIVF(nprobe=probe_count, sel=selector)
        scores, items = index.search(queries, fetch_count, params=parameters)
        rows = np.arange(len(queries))[:, None]
        items[np.isin(encode_pairs(rows, items), encode_pairs(*excluded_pairs))] = -1
        order = np.lexsort((items, -scores, items < 0))[:, :k]
        return items[rows, order], scores[rows, order]

    def _get_selector(self, unavailable_items: IntArray) -> Any:
        """Return a filter of `unavailable_items`, cached as most requests pass the same array."""
        import faiss

        if getattr(self, "_unavailable_items", None) is not unavailable_items:
            is_eligible = np.ones(self._index.ntotal, bool)
            is_eligible[unavailable_items] = False
            self._unavailable_items = unavailable_items
            self._selector = faiss.IDSelectorBitmap(np.packbits(is_eligible, bitorder="little"))
        return self._selector
