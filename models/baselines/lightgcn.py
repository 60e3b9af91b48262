"""LightGCN (He et al., 2020), a baseline: Deep NGCF whose layers only propagate over the graph."""

from pydantic import Field, NonNegativeFloat, PositiveFloat

from models.base.graph_embedding import Loss
from models.base.scorer import Count, Dimension, UnitInterval
from models.papers.deep_ngcf import Activation, DeepNGCFConfig, LayerCount


class LightGCNConfig(DeepNGCFConfig, frozen=True):
    embedding_dim: Dimension = 64
    layer_count: LayerCount = Field(3, alias="layers")
    residual_weight: UnitInterval = Field(0.0, alias="residual")
    mapping_weight: UnitInterval = Field(0.0, alias="mapping")
    activation: Activation = "none"
    smooth_input: bool = False
    normalise: bool = False
    popularity_exponent: UnitInterval = 0.0
    loss: Loss = "bpr"
    l2: NonNegativeFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.0
    epochs: Count = 60
    early_stopping_epochs: Count = 15
    batch_size: Count = 65536
    learning_rate: PositiveFloat = 0.05
