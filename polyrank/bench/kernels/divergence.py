"""`polyrank bench divergence`: how far a precision moves a model's next-token distributions, on the CPU's kernels."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from rich.table import Table
from torch import Tensor

from polyrank import hub
from polyrank.bench.precisions import AT_LOAD, FLOATS, INT4, MODEL_FILES, write_int4
from polyrank.bench.serving.client import Report
from polyrank.core.config import EngineConfig
from polyrank.core.worker import host_limits, memory_plan
from polyrank.core.worker.model_check import chunked_logits
from polyrank.errors import ConfigError
from polyrank.kernels import select_kernels
from polyrank.models.checkpoint import LoadedModel
from polyrank.models.quantization.activations import use_fp8_activations

_TOPICS = "tides", "inflation", "vaccines", "binary search", "the Roman Empire", "baking bread", "jazz", "volcanoes"
_FORMS = "Explain {} to a student.", "Write a story about {}."
_ON_REFERENCE: dict[str, dict[str, object]] = {  # the settings of those that the CPU's own kernels lack
    "fp8-kv": {"kv_cache_dtype": "fp8"},
    "fp8-activations": {"quantization": "fp8", "fp8_activations": True},
}


class _Reference:
    """The model's own greedy answers to chat prompts, and its distributions along them: transformers, in float32."""

    @torch.inference_mode()
    def __init__(self, folder: Path, answer_tokens: int) -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        chats = [[{"role": "user", "content": form.format(topic)}] for topic in _TOPICS for form in _FORMS]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        rows = model.generate(**inputs, do_sample=False, min_new_tokens=answer_tokens, max_new_tokens=answer_tokens)
        paddings = (inputs["attention_mask"] == 0).sum(1).tolist()
        texts = [row[padding:-1] for row, padding in zip(rows, paddings, strict=True)]
        self.texts: list[list[int]] = [text.tolist() for text in texts]
        self.logprobs = [model(text[None], logits_to_keep=answer_tokens).logits[0].log_softmax(-1) for text in texts]


def _load(folder: Path, precision: str, length: int) -> LoadedModel:
    settings = {"quantization": precision} if precision in AT_LOAD else {"dtype": precision}
    config = EngineConfig.checked(str(folder), _ON_REFERENCE.get(precision, settings))
    checkpoint = config.open_checkpoint()
    back_end = "reference" if precision in _ON_REFERENCE else "cpu"
    dtype = memory_plan.choose_dtype(config.dtype, checkpoint.dtype)
    kernels = select_kernels(back_end, torch.device("cpu"), dtype, fp8_kv=config.kv_cache_dtype == "fp8")
    with checkpoint.weights(kernels) as weights:
        model, _ = checkpoint.load(weights, length)
    if config.fp8_activations:
        use_fp8_activations(model.decoder)
    return model


def _logprobs(model: LoadedModel, reference: _Reference) -> list[Tensor]:
    """Computes the texts in pairs. The shorter of a pair is padded at its end, which no earlier position sees."""
    found = []
    positions, vocabulary = reference.logprobs[0].shape
    for pair in zip(reference.texts[::2], reference.texts[1::2], strict=True):
        length = max(map(len, pair))
        logits = chunked_logits(model, [text + [0] * (length - len(text)) for text in pair])
        for text, own in zip(pair, logits, strict=True):
            found.append(own[len(text) - positions : len(text), :vocabulary].log_softmax(-1))
    return found


def _figures(model: LoadedModel, reference: _Reference) -> Report:
    pairs = list(zip(reference.logprobs, _logprobs(model, reference), strict=True))
    divergences = torch.cat([(expected.exp() * (expected - found)).sum(1) for expected, found in pairs])
    agreements = torch.cat([expected.argmax(1) == found.argmax(1) for expected, found in pairs])
    return {
        "mean_kl": float(divergences.mean()),
        "p99_kl": float(divergences.quantile(0.99)),
        "same_likeliest_token": float(agreements.float().mean()),
        "positions": len(divergences),
    }


def measure(source: str, precisions: Sequence[str], answer_tokens: int) -> Report:
    """Returns, for each precision, the KL divergence in nats of Polyrank's distributions from the reference's."""
    known = *FLOATS, *AT_LOAD, INT4, *_ON_REFERENCE
    if unknown := set(precisions) - set(known):
        raise ConfigError(f"The precisions are {', '.join(known)}, not {min(unknown)}")
    host_limits.fit_threads()
    folder = hub.fetch(source, None, MODEL_FILES, ConfigError)
    if EngineConfig.checked(str(folder), {}).open_checkpoint().modalities:
        raise ConfigError("This benchmark takes a text model")
    reference = _Reference(folder, answer_tokens)
    length = max(map(len, reference.texts))
    report = {}
    with tempfile.TemporaryDirectory() as temporary:
        for precision in dict.fromkeys(precisions):
            if precision == INT4:
                write_int4(folder, Path(temporary, INT4))
                model = _load(Path(temporary, INT4), "auto", length)
            else:
                model = _load(folder, precision, length)
            report[precision] = _figures(model, reference)
    return report


def table(report: Report) -> Table:
    result = Table("Precision", "Mean KL (nats)", "p99 KL", "Same likeliest token", "Positions")
    for precision, row in report.items():
        divergences = f"{row['mean_kl']:.2g}", f"{row['p99_kl']:.2g}"
        result.add_row(precision, *divergences, f"{row['same_likeliest_token']:.1%}", f"{row['positions']:,}")
    return result
