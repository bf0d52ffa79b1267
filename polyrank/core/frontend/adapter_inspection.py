"""Checks an adapter as a server would, without one. The base model's layers are built without their values."""

import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from polyrank.core.config import EngineConfig
from polyrank.core.frontend.adapters import check_defaults
from polyrank.core.worker import memory_plan
from polyrank.errors import ConfigError
from polyrank.kernels.reference import ReferenceKernels
from polyrank.lora.own_text import TextReader
from polyrank.lora.peft.intake import Intake
from polyrank.lora.peft.reader import AdapterReader
from polyrank.lora.peft.settings import read_settings
from polyrank.lora.peft.sources import CONFIG, Source, stage
from polyrank.sandbox import Sandbox

_ANY_SIZE = 1 << 62


def inspect_adapter(source: Source, options: dict[str, Any]) -> dict[str, Any]:
    """Checks one adapter and returns a report on it.

    `options` are the engine's. Without a `model` among them, the base model is the one that the adapter names.
    """
    with tempfile.TemporaryDirectory(prefix="polyrank-") as scratch, closing(Sandbox()) as sandbox:
        folder = Path(scratch)
        notices = stage(source, folder, _ANY_SIZE)
        settings = read_settings(folder / CONFIG)  # before any model downloads
        model = options.pop("model", None) or settings.base_model_name_or_path
        if not model:
            raise ConfigError("The adapter does not name its base model; give it with --model")
        config = EngineConfig.checked(model, options)
        try:
            checkpoint = config.open_checkpoint()
        except ConfigError as error:
            raise ConfigError(f"The base model cannot be used; name another with --model. {error}") from error
        kernels = ReferenceKernels(torch.device("meta"), memory_plan.choose_dtype(config.dtype, checkpoint.dtype))
        with checkpoint.weights(kernels) as weights:
            layout = checkpoint.load(weights, 2, config.max_added_tokens)[0].layout
        reader = AdapterReader(layout, checkpoint.base(), config.max_lora_rank, sandbox)
        intake = Intake(reader, TextReader(checkpoint.text, sandbox), check=lambda _, text: check_defaults(text))
        found = intake.examine_staged(folder, notices, source.expert_layout)
    manifest = found.adapter.manifest
    return {
        "model": model,
        **manifest.model_dump(include={"digest", "rank", "trigger", "vocabulary"}),
        "bytes_in_memory": found.adapter.page_count * layout.page_bytes,
        "lora_on": manifest.adapts,
        "other_changes_to": manifest.alters,
        "own": sorted(found.text.model_dump(exclude_defaults=True)) if found.text else [],
        "notices": found.notices,
    }
