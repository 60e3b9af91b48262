"""Item-based k-nearest neighbours, a baseline: a score is a sum of cosines with history items."""

from functools import cached_property

import numpy as np
from pydantic import Field, NonNegativeInt
from scipy.sparse import csr_array, vstack
from torch import Tensor

from domain.arrays import Array, IntArray, iterate_batches
from domain.dataset import Dataset
from domain.histories import Histories
from domain.ties import truncate_histories
from models.base.scorer import Config, Count, Scorer
from models.ops import graph
from models.ops.sparse import Csr

_ITEM_BATCH_SIZE = 512
_MAX_TRAINING_HISTORY_LENGTH = 5000  # the number of item pairs is quadratic in the length


class ItemKNNConfig(Config, frozen=True):
    neighbour_count: Count = Field(200, alias="neighbours")  # stored per item
    max_history_length: NonNegativeInt = Field(0, alias="latest")  # when serving; 0 is unlimited
    include_self: bool = Field(True, alias="itself")  # as a neighbour, so that items can repeat


class ItemKNN(Scorer):
    """The model has no embeddings, so a history is encoded directly as its item scores."""

    config: ItemKNNConfig

    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        positives = data.group_by_user().select_positives()
        positives = truncate_histories(positives, _MAX_TRAINING_HISTORY_LENGTH)
        user_items = graph.build_binary_matrix(positives, data.item_count)
        item_users = user_items.T.tocsr()
        norms = np.sqrt(graph.compute_degrees(item_users))

        def find_neighbours(items: IntArray) -> Csr:
            def select_nearest(row: int, columns: Array, cosines: Array) -> IntArray:
                eligible = np.flatnonzero((columns != items[row]) | self.config.include_self)
                nearest = graph.find_largest_indices(cosines[eligible], self.config.neighbour_count)
                return eligible[nearest]

            cosines = (item_users[items] @ user_items) * (1 / norms) * (1 / norms[items, None])
            return graph.select_entries(csr_array(cosines), select_nearest)

        batches = iterate_batches(np.arange(data.item_count), _ITEM_BATCH_SIZE)
        matrix = csr_array(vstack([find_neighbours(items) for items in batches]))
        self.tables = {
            "cosines": matrix.data,
            "neighbours": matrix.indices,
            "offsets": matrix.indptr,
        }

    @cached_property
    def _cosines(self) -> Csr:
        item_count = len(self.tables["offsets"]) - 1
        arrays = self.tables["cosines"], self.tables["neighbours"], self.tables["offsets"]
        return csr_array(arrays, shape=(item_count, item_count))

    def encode_histories(self, histories: Histories) -> Tensor:
        if self.config.max_history_length:
            histories = truncate_histories(histories, self.config.max_history_length)
        user_items = graph.build_binary_matrix(histories, self._cosines.shape[0])
        return self.to_tensor((user_items @ self._cosines).toarray())

    def compute_scores(self, encoded: Tensor, candidates: Tensor | None = None) -> Tensor:
        return encoded if candidates is None else encoded.gather(1, candidates)

    def compute_similarity(self, anchors: Histories) -> Tensor:
        anchor_items = graph.build_binary_matrix(anchors, self._cosines.shape[0])
        mean_cosines = graph.build_transition_matrix(anchor_items) @ self._cosines
        return self.to_tensor(mean_cosines.toarray())

    def get_item_embeddings(self) -> None:
        return None
