"""Embeds the same texts with Polyrank and with sentence-transformers, with adapters and without, in one process.

sentence-transformers gets its best case: all of an adapter's texts in one call, which sorts them by length, and
whichever batch size is the fastest. It is measured both switching between PEFT's adapters and merging each in turn.
"""

import copy
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from rich.table import Table
from torch import Tensor

from polyrank.core.engine import Engine, tune_interpreter
from polyrank.core.pooling import PoolingRequest
from polyrank.errors import ConfigError, EngineError

_MEDIAN_WORDS = 32
_BATCH_SIZES = (2, 4, 8, 16, 32)
_TRIAL_GROUPS = 4  # adapters whose texts choose the batch size
_MOST_DIFFERENCE = {"float32": 1e-4, "bfloat16": 0.05, "float16": 0.01}  # as a share of a vector's length
_THEIRS = "sentence-transformers"

Groups = dict[str | None, list[str]]  # the texts, by their adapter


@dataclass(frozen=True)
class Settings:
    model: str
    texts: int
    adapters: int
    rank: int
    targets: Sequence[str]  # none means every linear layer
    dtype: str
    device: str
    repeats: int


def measure(settings: Settings) -> dict[str, Any]:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise ConfigError("This benchmark needs sentence-transformers. Install polyrank[bench]") from error
    if settings.texts < max(settings.adapters, _TRIAL_GROUPS):
        raise ConfigError(f"--texts must be at least --adapters, and at least {_TRIAL_GROUPS}")
    with (
        Engine(settings.model, dtype=settings.dtype, device=settings.device) as engine,
        tempfile.TemporaryDirectory(prefix="polyrank-") as folder,
    ):
        plain = SentenceTransformer(settings.model, device=settings.device, model_kwargs={"dtype": settings.dtype})
        adapted = copy.deepcopy(plain)
        tuner = _add_adapters(adapted, settings, Path(folder))
        for name in tuner.peft_config:
            engine.add_adapter(name, Path(folder) / name)
        tune_interpreter()
        texts = _texts(plain.tokenizer, settings.texts, engine.max_model_len)
        groups: Groups = {name: texts[index :: settings.adapters] for index, name in enumerate(tuner.peft_config)}
        theirs = {
            f"{_THEIRS}, switching": partial(_encode, adapted, tuner, False),
            f"{_THEIRS}, merging": partial(_encode, adapted, tuner, True),
        }
        lengths = [len(ids) for ids in plain.tokenizer(texts).input_ids]
        return {
            "settings": vars(settings) | {"threads": torch.get_num_threads(), "kernels": engine.kernels},
            "tokens": {"least": min(lengths), "median": statistics.median(lengths), "most": max(lengths)},
            "runs": {
                "no adapters": _compare(
                    engine, {None: texts}, {_THEIRS: partial(_encode, plain, None, False)}, settings
                ),
                f"{settings.adapters} adapters": _compare(engine, groups, theirs, settings),
            },
        }


def _texts(tokenizer: Any, count: int, longest: int) -> list[str]:
    """Random words, in log-normal numbers."""
    generator = random.Random(0)
    decoded = (tokenizer.decode([token]).strip() for token in range(min(len(tokenizer), 8192)))
    words = [word for word in decoded if word.isascii() and word.isalpha()]
    texts = []
    for _ in range(count):
        length = round(_MEDIAN_WORDS * generator.lognormvariate(0, 0.8))
        texts.append(" ".join(generator.choices(words, k=max(1, min(length, longest - 2)))))
    return texts


def _add_adapters(model: Any, settings: Settings, folder: Path) -> Any:
    """Adds seeded adapters to the model's transformer, saves them, and returns PEFT's wrapper."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=settings.rank, lora_alpha=settings.rank, target_modules=list(settings.targets) or "all-linear"
    )
    tuner = peft.get_peft_model(model.transformers_model, config, "a0", autocast_adapter_dtype=False)
    for index in range(1, settings.adapters):
        tuner.add_adapter(f"a{index}", config, autocast_adapter_dtype=False)
    for key, parameter in tuner.named_parameters():
        if ".lora_B." in key:
            parameter.data.normal_(std=0.02)
    tuner.eval().save_pretrained(str(folder))
    return tuner


def _encode(model: Any, tuner: Any, merge: bool, batch_size: int, groups: Groups) -> Tensor:
    vectors = []
    for name, texts in groups.items():
        if name:
            tuner.set_adapter(name, inference_mode=True)
        if merge:
            tuner.merge_adapter()
        vectors.append(model.encode(texts, batch_size=batch_size, convert_to_tensor=True, show_progress_bar=False))
        if merge:
            tuner.unmerge_adapter()
    return torch.cat(vectors).float().cpu()


def _pool(engine: Engine, groups: Groups) -> Tensor:
    """Each run has a salt of its own, so that a decoder's prefix cache does not help it."""
    options: dict[str, Any] = {"truncate_prompt_tokens": -1, "cache_salt": str(time.time_ns())}
    requests = [
        PoolingRequest(task="embed", inputs=[*texts], adapter=name, **options) for name, texts in groups.items()
    ]
    return torch.tensor([vector for result in engine.pool(requests) for vector in result.vectors])


def _timed(run: Callable[[], Tensor]) -> tuple[float, float, Tensor]:
    wall = time.perf_counter()
    cpu = time.process_time()
    vectors = run()
    return time.perf_counter() - wall, time.process_time() - cpu, vectors


def _compare(
    engine: Engine, groups: Groups, theirs: Mapping[str, Callable[[int, Groups], Tensor]], settings: Settings
) -> dict[str, dict[str, float]]:
    """The contenders take turns. Each one's vectors must be those of sentence-transformers."""
    trial = {name: texts[: settings.texts // _TRIAL_GROUPS] for name, texts in list(groups.items())[:_TRIAL_GROUPS]}
    runs = {"Polyrank": partial(_pool, engine, groups)}
    report: dict[str, dict[str, float]] = {"Polyrank": {}}
    _pool(engine, {name: texts[:1] for name, texts in groups.items()})
    for name, encode in theirs.items():
        encode(_BATCH_SIZES[-1], trial)
        best = min(_BATCH_SIZES, key=lambda size: _timed(partial(encode, size, trial))[0])
        runs[name] = partial(encode, best, groups)
        report[name] = {"batch_size": best}
    rounds = [{name: _timed(run) for name, run in runs.items()} for _ in range(settings.repeats)]
    expected = rounds[0][next(iter(theirs))][2]
    for name, figures in report.items():
        walls, cpus, vectors = zip(*(timings[name] for timings in rounds), strict=True)
        figures["texts_per_second"] = settings.texts / statistics.median(walls)
        figures["texts_per_cpu_second"] = settings.texts / statistics.median(cpus)
        figures["difference"] = float(((vectors[0] - expected).abs().amax(1) / expected.norm(dim=1)).max())
    if report["Polyrank"]["difference"] > _MOST_DIFFERENCE[settings.dtype]:
        raise EngineError(f"The embeddings differ from those of {_THEIRS} by {report['Polyrank']['difference']:.2g}")
    return report


def table(report: dict[str, Any]) -> Table:
    title = "{texts} texts, {dtype}, {threads} threads".format(**report["settings"])
    title += "; {least} to {most} tokens, median {median:g}".format(**report["tokens"])
    result = Table("", "", "batch", "texts/s", "per CPU s", "Polyrank is", "difference", title=title)
    for case, contenders in report["runs"].items():
        ours = contenders["Polyrank"]["texts_per_second"]
        for name, figures in contenders.items():
            speeds = f"{figures['texts_per_second']:.1f}", f"{figures['texts_per_cpu_second']:.1f}"
            ratio = f"{ours / figures['texts_per_second']:.2f}x" if name != "Polyrank" else ""
            result.add_row(
                case, name, str(figures.get("batch_size", "")), *speeds, ratio, f"{figures['difference']:.0e}"
            )
    return result
