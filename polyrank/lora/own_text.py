"""An adapter's own tokenizer, chat template and generation settings, where they differ from the base model's."""

import hashlib
import json
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cachetools import LRUCache
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from polyrank import hub
from polyrank.errors import AdapterError, describe
from polyrank.lora import rendering
from polyrank.sandbox import Sandbox, SandboxError

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
TEMPLATE_SECONDS = 2
_TOKENIZER_SECONDS = 60
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


class ClassifierConfig(BaseModel):
    """What a classifier's config.json says beyond its weights."""

    model_config = ConfigDict(frozen=True, strict=True)

    labels: list[str] = []  # by their ids
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    pad_token_id: int | None = None


class OwnText(BaseModel):
    """The stored record of how an adapter's tokenizer, template and generation settings differ from the base's."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    tokenizer: str | None = None  # the digest of its file
    template: str | None = None
    special_tokens: dict[str, str] = {}
    end_tokens: list[NonNegativeInt] = []  # in addition to the base model's
    defaults: dict[str, int | float] = {}
    classifier: ClassifierConfig | None = None

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """A launch knows an adapter by a hash of this, which for all but classifiers must stay as it was stored."""
        return (field for field in super().__repr_args__() if field != ("classifier", None))


@dataclass(frozen=True)
class BaseText:
    """The base model's tokenizer, template and generation settings, which an adapter's are compared with."""

    tokenizer: Any  # a transformers tokenizer
    folder: Path  # where the tokenizer's files are
    template: str | None
    end_tokens: frozenset[int]
    defaults: Mapping[str, Any]
    placeholders: tuple[str, ...]


def default_template(template: Any) -> Any:
    """Returns the default chat template, from a single template or from several named ones."""
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    return template.get("default") if isinstance(template, dict) else template


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class TextReader:
    """Reads an adapter's tokenizer, chat template and generation settings, and checks them in the sandbox.

    Trainers save the same files with every checkpoint, so the sandbox's results are cached.
    """

    def __init__(self, base: BaseText, sandbox: Sandbox) -> None:
        self._base = base
        self._sandbox = sandbox
        self._lock = threading.Lock()
        self._tokenizers: LRUCache[str, tuple[str | None, list[int | None]]] = LRUCache(8)
        self._templates: LRUCache[str, bool] = LRUCache(64)

    def read(self, folder: Path, vocabulary: int, labels: int = 0) -> tuple[OwnText | None, bytes | None]:
        """Returns what differs from the base model, and the adapter's tokenizer file if it has its own.

        `labels` is the number that the adapter's classifier has, if it has one.
        """

        def fields(name: str) -> dict[str, Any]:
            return hub.read_json(folder / name, AdapterError) if (folder / name).is_file() else {}

        base = self._base
        generation = fields("generation_config.json")
        settings = fields("special_tokens_map.json") | fields("tokenizer_config.json")
        template = self._template(folder, fields("chat_template.json") or settings)
        named: dict[str, Any] = {}
        for role in _ROLES:
            entry = settings.get(role)
            named[role] = entry.get("content") if isinstance(entry, dict) else entry
        named = {role: token for role, token in named.items() if token and token != getattr(base.tokenizer, role)}
        added = settings.get("added_tokens_decoder") or {
            str(number): {"content": token} for token, number in fields("added_tokens.json").items()
        }
        tokenizer, ends = self._tokenizer(folder, added, named.get("eos_token"))
        listed = generation.get("eos_token_id")
        ends += listed if isinstance(listed, list) else [listed]
        defaults = {name: generation.get(name) for name in SAMPLING_DEFAULTS}
        try:
            text = OwnText(
                tokenizer=tokenizer and hashlib.sha256(tokenizer.encode()).hexdigest(),
                template=template,
                special_tokens={
                    role: token for role, token in named.items() if role in (template or base.template or "")
                },
                end_tokens=[end for end in ends if end is not None and end not in tuple(base.end_tokens)],
                defaults={
                    name: value for name, value in defaults.items() if value not in (None, base.defaults.get(name))
                },
                classifier=_classifier_config(fields("config.json"), labels) if labels else None,
            )
        except ValidationError as error:
            raise AdapterError(
                f"The adapter's tokenizer, config or generation config has a bad {describe(error)[0]}"
            ) from error
        if max(text.end_tokens, default=0) >= vocabulary:
            raise AdapterError(
                f"The adapter ends its answers with token {max(text.end_tokens)}, but has only {vocabulary} tokens. "
                "If tokens were added, save it with the resized embedding and head"
            )
        return (None if text == OwnText() else text), tokenizer.encode() if tokenizer else None

    def write(self, text: OwnText, tokenizer: str | None, folder: Path) -> None:
        """Writes the files from which `read` gets these differences from the base model."""
        generation: dict[str, Any] = dict(text.defaults)
        if text.end_tokens:
            generation["eos_token_id"] = [*dict.fromkeys(text.end_tokens), *sorted(self._base.end_tokens)]
        config = {}
        if text.classifier:
            config = text.classifier.model_dump(exclude_none=True)
            config["id2label"] = dict(enumerate(config.pop("labels")))
        files = {
            "tokenizer.json": tokenizer,
            "chat_template.jinja": text.template,
            "tokenizer_config.json": text.special_tokens,
            "generation_config.json": generation,
            "config.json": config,
        }
        for name, content in files.items():
            if content:
                (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")

    def _template(self, folder: Path, settings: Mapping[str, Any]) -> str | None:
        path = folder / "chat_template.jinja"
        bases = (self._base.template, self._base.tokenizer.chat_template)
        try:
            template = (
                path.read_text("utf-8-sig") if path.is_file() else default_template(settings.get("chat_template"))
            )
            if not template or template in map(default_template, bases):
                return None
            if not isinstance(template, str) or len(template) > 1 << 20:
                raise AdapterError("The adapter's chat template is not a text of at most 1 MiB")
            template.encode()  # JSON can spell half of a surrogate pair, which cannot be stored
            with self._lock:
                if template not in self._templates:
                    self._sandbox.call(rendering.check_template, template, seconds=TEMPLATE_SECONDS)
                    self._templates[template] = True
            return template
        except (SandboxError, UnicodeError) as error:
            raise AdapterError(f"The adapter's chat template cannot be used: {error}") from error

    def _tokenizer(self, folder: Path, added: Any, end: Any) -> tuple[str | None, list[int | None]]:
        """Returns the adapter's tokenizer as JSON, or None for the base's, and the id of `end` if that is given."""
        base = self._base
        digest = _digest(folder / "tokenizer.json")
        for name in () if digest else ("tokenizer.model", "vocab.json"):
            own_file = folder / name
            base_file = base.folder / name
            if own_file.is_file() and base_file.is_file() and not _same(own_file, base_file):
                raise AdapterError(
                    f"The adapter's {name} is not the base model's. Save its tokenizer as tokenizer.json"
                )
        if not (digest or added or end):
            return None, []
        wanted = [*base.placeholders, *filter(None, [end])]
        key = json.dumps([digest, added, wanted])
        with self._lock:
            if key not in self._tokenizers:
                files = base.folder / "tokenizer.json", folder / "tokenizer.json"
                paths = [str(file) if file.is_file() else None for file in files]
                arguments = base.tokenizer.backend_tokenizer.to_str(), *paths, added, wanted
                try:
                    found = self._sandbox.call(rendering.own_tokenizer, *arguments, seconds=_TOKENIZER_SECONDS)
                except SandboxError as error:
                    raise AdapterError(f"The adapter's tokenizer cannot be used: {error}") from error
                self._tokenizers[key] = found
            tokenizer, ids = self._tokenizers[key]
        media = len(base.placeholders)
        if None in ids or ids[:media] != list(map(base.tokenizer.convert_tokens_to_ids, base.placeholders)):
            raise AdapterError(f"The adapter's tokenizer lacks one of {wanted}, or has moved a placeholder of media")
        return tokenizer, ids[media:]


def _classifier_config(fields: Mapping[str, Any], labels: int) -> ClassifierConfig | None:
    names = fields.get("id2label") or {}
    if names and not (isinstance(names, dict) and names.keys() == set(map(str, range(labels)))):
        raise AdapterError(f"The adapter has {labels} labels, but the id2label of its config.json does not name those")
    config = ClassifierConfig(
        labels=[names[str(label)] for label in range(len(names))],
        problem_type=fields.get("problem_type"),
        pad_token_id=fields.get("pad_token_id"),
    )
    return None if config == ClassifierConfig() else config


def _same(ours: Path, theirs: Path) -> bool:
    if ours.suffix == ".json":
        return hub.read_json(ours, AdapterError) == hub.read_json(theirs, AdapterError)
    return _digest(ours) == _digest(theirs)
