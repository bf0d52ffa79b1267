"""Turns the vectors that the heads gave into a request's result."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.core.generation import Generation
from polyrank.core.pooling import PoolingRequest, PoolingResult
from polyrank.lora.own_text import ClassifierConfig
from polyrank.models.pooling.settings import PoolingSettings, activation


@dataclass(frozen=True)
class Pooling:
    """A validated pooling request. Run its `generations`, one for each text that the model reads, and take `result`."""

    request: PoolingRequest
    generations: Sequence[Generation]
    settings: PoolingSettings
    classifier: ClassifierConfig | None  # None for an embedder
    pairs: Sequence[tuple[int, int]] = ()  # if an embedder scores: the generations of each query and its document

    def result(self) -> PoolingResult:
        results = [generation.result for generation in self.generations]
        vectors = [result.pooled for result in results]
        width = len(vectors[0])
        if self.classifier:
            vectors = self._activated(torch.tensor(vectors), self.classifier).tolist()
        elif self.pairs:
            queries, documents = torch.tensor(vectors)[torch.tensor(self.pairs).T]
            vectors = _similarities(queries, documents, self.settings.similarity)[:, None].tolist()
        elif self.request.dimensions:
            vectors = self._shortened(torch.tensor(vectors), self.request.dimensions).tolist()
        labels = (self.classifier.labels or [f"LABEL_{label}" for label in range(width)]) if self.classifier else []
        return PoolingResult(
            vectors=vectors,
            labels=labels,
            adapters=results[0].adapters,
            prompt_tokens=sum(len(result.prompt_token_ids) for result in results),
            cached_tokens=sum(result.cached_tokens for result in results),
        )

    def _activated(self, logits: Tensor, classifier: ClassifierConfig) -> Tensor:
        if not self.request.use_activation:
            return logits
        if self.request.task == "score":
            return activation(self.settings.score_activation)(logits)
        if classifier.problem_type == "regression":
            return logits
        if classifier.problem_type == "multi_label_classification" or logits.shape[1] == 1:
            return logits.sigmoid()
        return logits.softmax(1)

    def _shortened(self, embeddings: Tensor, dimensions: int) -> Tensor:
        kept = embeddings[:, :dimensions]
        return functional.normalize(kept, dim=1) if self.settings.normalises else kept


def _similarities(queries: Tensor, documents: Tensor, name: str) -> Tensor:
    if name == "cosine":
        return functional.cosine_similarity(queries, documents)
    if name == "dot":
        return (queries * documents).sum(1)
    distances: Tensor = torch.linalg.vector_norm(queries - documents, 2 if name == "euclidean" else 1, dim=1)
    return -distances
