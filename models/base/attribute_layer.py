"""The layer that embeds encoded user or item attributes."""

import numpy as np
import torch
from torch import Tensor, nn

from domain.arrays import IntArray
from domain.attribute_encoder import PADDING_INDEX, AttributeEncoder


class AttributeEmbedding(nn.Module):
    """Computes x W + b for the multi-hot x of attribute indices: [..., T] -> [..., dimension]."""

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0))
        self.bias = nn.Parameter(torch.zeros(embedding_dim))

    def initialise_weights(
        self, encoder: AttributeEncoder, attributes: IntArray, std: float
    ) -> None:
        """Initialise the rows of `attributes`. The others get no gradient, so they are zero."""
        weight = self.bias.new_empty(1 + len(encoder), len(self.bias)).normal_(std=std)
        unused_indices = np.setdiff1d(np.arange(len(weight)), attributes)
        weight[np.append(unused_indices, PADDING_INDEX)] = 0
        self.weight.data = weight

    def forward(self, attributes: Tensor) -> Tensor:
        return nn.functional.embedding(attributes, self.weight, PADDING_INDEX).sum(-2) + self.bias
