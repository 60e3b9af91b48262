"""The papers' models as signals. They train briefly, as they only supplement the other signals."""

from abc import abstractmethod

import numpy as np
import torch

from domain.arrays import Array, IntArray
from models.base.scorer import GradientModel
from models.cost import FitCost
from models.papers.clsr_gnn import CLSRGNN, CLSRConfig
from models.papers.dccf import DCCF, DCCFConfig
from models.papers.deep_ngcf import DeepNGCF, DeepNGCFConfig
from models.two_stage.signals.base import TrainingMatrices
from models.two_stage.signals.context import DataProfile, HistoryContext
from models.two_stage.signals.embeddings import EmbeddingSignal


class ModelSignal(EmbeddingSignal):
    """The score of a gradient model, and the cosines of its item vectors."""

    tier = "expensive"

    def __init__(self, profile: DataProfile) -> None:
        super().__init__(profile)
        self.model = self.build_model()

    @abstractmethod
    def build_model(self) -> GradientModel:
        """Return the unfitted model. Stored weights depend on its architecture."""

    @classmethod
    def is_applicable(cls, profile: DataProfile) -> bool:
        return not profile.is_session_based

    @property
    def feature_names(self) -> list[str]:
        cosines = [f"cosine_{weighting}" for weighting in self.profile.weighting_names]
        return ["score", *cosines, "norm"]

    def fit_tables(self, matrices: TrainingMatrices, rng: np.random.Generator) -> None:
        self.model.initialise_state(matrices.data, rng)

    @property
    def gradient_model(self) -> GradientModel:
        return self.model

    def finalise_tables(self) -> None:
        self.store_vectors(self.model.item_vectors.T)

    @torch.inference_mode()
    def encode_histories(self, context: HistoryContext) -> Array:
        """Return the model's vector for each history [B, d], computed once for each `context`."""
        if self.name not in context.encodings:
            encoded = self.model.encode_histories(self.model.select_events(context.histories))
            context.encodings[self.name] = encoded.cpu().numpy()
        return context.encodings[self.name]

    def compute_features(self, context: HistoryContext, candidates: IntArray) -> Array:
        encoded = self.encode_histories(context)
        queries = np.concatenate([encoded[:, None], self.compute_history_vectors(context)], axis=1)
        _, vector_count, dimension = queries.shape
        spans = [(index, 0, dimension) for index in range(vector_count)]
        return self.compute_cosine_features(queries, spans, candidates)


class CLSRGNNSignal(ModelSignal):
    name = "clsr-gnn"
    fit_cost = FitCost(1.5, per_million_events=70)
    request_microseconds = 100

    @classmethod
    def is_applicable(cls, profile: DataProfile) -> bool:
        return profile.is_session_based

    def build_model(self) -> GradientModel:
        settings = {"epochs": 3, "negatives": 512, "batch_size": 2048, "learning_rate": 0.02}
        return CLSRGNN(CLSRConfig.model_validate(settings))


class DCCFSignal(ModelSignal):
    name = "dccf"
    fit_cost = FitCost(1, per_million_events=25, per_million_items=700, per_million_histories=700)
    request_microseconds = 400

    def build_model(self) -> GradientModel:
        return DCCF(DCCFConfig(epochs=10))


class DeepNGCFSignal(ModelSignal):
    name = "deep-ngcf"
    fit_cost = FitCost(1, per_million_events=30, per_million_items=1500, per_million_histories=1500)
    request_microseconds = 150

    def build_model(self) -> GradientModel:
        return DeepNGCF(DeepNGCFConfig(embedding_dim=64, epochs=8))
