"""The family of all checkpoints that have no native one. It asks transformers for what a family would have to say."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from polyrank.errors import ConfigError, PolyrankError
from polyrank.lora.peft.base import Readers
from polyrank.models import rope
from polyrank.models.family import Comparison, Family, Files
from polyrank.models.general.model import GeneralModel
from polyrank.models.general.names import Names
from polyrank.models.general.plain import plain_logits
from polyrank.models.general.probe import check_modules, probe
from polyrank.models.general.skeleton import Skeleton, Unsupported, is_transposed
from polyrank.models.model import Model
from polyrank.models.placement import Placement
from polyrank.models.quantization.experts import is_fused_experts
from polyrank.models.weights import Weights

logger = logging.getLogger(__name__)

_MATRIX_OF_ONE_EXPERT = re.compile(r"\.experts\.\d+\.(gate|up|down)_proj\.weight$")


class GeneralFamily(Family):
    """`check` comes first, and learns all that the other methods say."""

    description = "the general model"

    def check(self, config: Any) -> None:
        self._config = config
        self._name = ", ".join(config.architectures or [config.model_type])
        with self._refusing_on_error():
            if config.get_text_config() is not config:
                raise Unsupported("a multimodal model, or one with an encoder")
            check_modules(config)
            skeleton = Skeleton(config)
            self._read_names(skeleton)
            self._length = _longest_sequence(config)
            self._behaviour = probe(skeleton, self._length)

    def check_loaded(self, files: Files, dtype: torch.dtype, compare: Comparison) -> None:
        with self._refusing_on_error():
            disagreement = compare(partial(plain_logits, self._config, files.base().open(), dtype))
            if disagreement:
                raise Unsupported(f"it correctly: on a short prompt in chunks, {disagreement}")

    @contextmanager
    def _refusing_on_error(self) -> Iterator[None]:
        """Turns whatever goes wrong in transformers' code into a refusal that names the model."""
        refusal = f"The architecture {self._name} is not supported:"
        try:
            yield
        except Unsupported as error:
            raise ConfigError(f"{refusal} the general model cannot serve {error}") from None
        except (PolyrankError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ConfigError(f"{refusal} its code fails in the general model: {error!r}") from error

    def rename(self, path: str) -> str:
        return self._names.rename(path)

    def table_paths(self) -> tuple[str, str]:
        return self._table_paths

    def with_tied_tensors(self, readers: Readers) -> Readers:
        return self._names.converted(readers)

    def longest_sequence(self, config: Any) -> int:
        return self._length

    def check_placement(self, config: Any, placement: Placement) -> None:
        raise ConfigError(
            f"{self._name} is served by the general model, which runs on one device. "
            "Leave out --tensor-parallel-size and --pipeline-parallel-size"
        )

    def is_quantised_at_load(self, name: str) -> bool:
        if self._has_transposed_weights:
            raise ConfigError(f"--quantization is not supported for {self._name}, whose layers are Conv1D")
        return name in self._linear_weights or is_fused_experts(name) or bool(_MATRIX_OF_ONE_EXPERT.search(name))

    def has_transposed_experts(self, config: Any, name: str, shape: torch.Size) -> bool:
        return any(spec.transposed for spec in self._behaviour.experts)

    def load_model(
        self, config: Any, weights: Weights, *, tied: bool, length: int, added_tokens: int, placement: Placement
    ) -> Model:
        with self._refusing_on_error():
            model = GeneralModel(config, self._behaviour, weights, tied, added_tokens)
        weights.discard(self._names.is_unused)
        return model

    def _read_names(self, skeleton: Skeleton) -> None:
        self._names = Names(skeleton)
        self._table_paths = skeleton.embedding_path, skeleton.head_path
        self._linear_weights = {
            f"{path}.weight" for path, module in skeleton.linears.items() if not skeleton.is_router(path, module)
        }
        self._has_transposed_weights = any(map(is_transposed, skeleton.linears.values()))


def _longest_sequence(config: Any) -> int:
    if not getattr(config, "max_position_embeddings", None):
        raise Unsupported("a config without max_position_embeddings")
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        return int(config.max_position_embeddings)
    for kind in parameters, *parameters.values():
        if isinstance(kind, Mapping) and kind.get("rope_type") == "longrope":
            # Beyond this, transformers would choose the frequencies for a whole batch by its longest sequence.
            longest = int(kind["original_max_position_embeddings"])
            logger.warning("The general model serves LongRoPE only up to its original length, %d tokens", longest)
            return longest
    return rope.longest_sequence(config)
