"""Copies an adapter's files into a folder of ours: from a folder, the hub, a URL that fsspec opens, or an upload."""

import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, get_args

from polyrank import hub
from polyrank.errors import AdapterError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
_MIB = 1 << 20
# The size limit in bytes of each file other than the weights.
SMALL_FILES = {
    **dict.fromkeys(("tokenizer.json", "tokenizer.model", "vocab.json"), 128 * _MIB),
    **dict.fromkeys((CONFIG, "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"), 16 * _MIB),
    **dict.fromkeys(("chat_template.jinja", "chat_template.json", "generation_config.json", "config.json"), _MIB),
}
_MORE_WEIGHTS = ("non_lora_trainables.bin", "vit.safetensors")  # LLaVA's trainer and ms-swift write them
_UNUSED = {
    **dict.fromkeys(("preprocessor_config.json", "processor_config.json"), "the base model's processor is"),
    **dict.fromkeys(("value_head.safetensors", "value_head.bin"), "only generation is served"),  # LLaMA-Factory's
}
_INDEX = f"{WEIGHTS}.index.json"  # Axolotl writes one for a large adapter that was trained with FSDP
_KNOWN = (WEIGHTS, *SMALL_FILES, *_MORE_WEIGHTS, *_UNUSED)

Files = Mapping[str, Callable[[], IO[bytes]]]
ExpertLayout = Literal["rank_major", "rank_major_transposed", "grouped_by_expert", "grouped_by_expert_transposed"]
EXPERT_LAYOUTS: tuple[str, ...] = get_args(ExpertLayout)


@dataclass(frozen=True)
class Source:
    """Where an adapter's files come from.

    For an upload, `files` holds them and `location` is only a label. A `public` source is a hub id, fetched with no
    token. `expert_layout` says how to read tensors for experts that could be read in more than one way.
    """

    location: str
    revision: str | None = None
    subfolder: str | None = None
    files: Mapping[str, IO[bytes]] | None = None
    public: bool = False
    expert_layout: ExpertLayout | None = None

    def __post_init__(self) -> None:
        if self.expert_layout not in (None, *EXPERT_LAYOUTS):
            raise AdapterError(f"expert_layout must be one of {', '.join(EXPERT_LAYOUTS)}", "expert_layout")


def _in_folder(source: Source, subfolder: PurePosixPath) -> Files:
    patterns = [str(subfolder / name) for name in (*_KNOWN, _INDEX, f"*/{CONFIG}")]
    folder = hub.fetch(source.location, source.revision, patterns, AdapterError) / subfolder
    if not (folder / CONFIG).is_file():
        inner = sorted(config.parent.name for config in folder.glob(f"*/{CONFIG}"))
        if inner:
            raise AdapterError(f"There is no {CONFIG} at the top. Name a subfolder: {', '.join(inner[:8])}")
    return {name: partial(io.FileIO, folder / name) for name in (*_KNOWN, _INDEX) if (folder / name).is_file()}


def _at_url(source: Source, subfolder: PurePosixPath) -> Files:
    import fsspec

    if source.revision is not None or "::" in source.location:
        raise AdapterError("A URL has no revision, and may not chain file systems with `::`")
    try:
        system, root = fsspec.url_to_fs(source.location, use_listings_cache=False, skip_instance_cache=True)
        entries: list[dict[str, Any]] = system.ls(f"{root.rstrip('/')}/{subfolder}".removesuffix("/."), detail=True)
    except ImportError as error:
        raise AdapterError(f"This kind of URL needs another package; for S3, install polyrank[s3]: {error}") from error
    except Exception as error:  # each file system raises its own exception types
        raise AdapterError(f"The URL cannot be listed: {error!r}") from error
    paths = [entry["name"] for entry in entries if entry["type"] == "file"]
    return {PurePosixPath(path).name: partial(system.open, path, "rb") for path in paths}


def _subfolder(source: Source) -> PurePosixPath:
    path = PurePosixPath(source.subfolder or "")
    if path.is_absolute() or ".." in path.parts or set(str(path)) & set("*?[\0") or len(str(path).encode()) > 255:
        raise AdapterError("subfolder must be a plain path within the source", "subfolder")
    return path


def _listed(source: Source) -> Files:
    if source.files is not None:
        return {name: partial(source.files.__getitem__, name) for name in source.files}
    subfolder = _subfolder(source)
    return _at_url(source, subfolder) if "://" in source.location else _in_folder(source, subfolder)


def other_format(fields: Mapping[str, Any]) -> str | None:
    """Returns a refusal if an adapter_config.json has the fields of a known format that is not PEFT's."""
    if "lora_parameters" in fields or "fine_tune_type" in fields or ("rank" in fields and "peft_type" not in fields):
        return (
            "This is an MLX adapter, and Polyrank serves PEFT's format. Fuse it into its base with mlx_lm.fuse, "
            "dequantised, and serve the result as a model"
        )
    if fields.get("swift_type"):
        return "This adapter is in ms-swift's own format, not PEFT's. Convert it with Swift.save_to_peft_format"
    if "model_type" in fields and "peft_type" not in fields:
        return "This is a model's config, not an adapter's. Take the one in a checkpoint folder of the same run"
    return None


def _why_no_weights(files: Files) -> str:
    try:
        with files[CONFIG]() as file:
            refusal = other_format(json.loads(file.read(_MIB)))
    except Exception:  # a config that cannot be read says nothing about the missing weights
        refusal = None
    if refusal:
        return refusal
    if _INDEX in files:
        return f"The adapter is in shards ({_INDEX}), which PEFT does not load either. Save them as one {WEIGHTS}"
    return (
        f"There is no {WEIGHTS}. A pickle ({PICKLE}) is never opened here: "
        "convert it offline with `polyrank adapters convert FOLDER NEW_FOLDER`"
    )


def list_files(source: Source) -> Files:
    """Returns the files that bear on the adapter, each with a function that opens it."""
    files = _listed(source)
    if CONFIG not in files:
        raise AdapterError(f"There is no {CONFIG}, so this is not a PEFT adapter")
    if WEIGHTS not in files:
        raise AdapterError(_why_no_weights(files))
    if more := [name for name in _MORE_WEIGHTS if name in files]:
        raise AdapterError(
            f"{more[0]} holds trained weights that PEFT does not load. List those modules in modules_to_save, or merge "
            "them into the base model"
        )
    return {name: files[name] for name in _KNOWN if name in files}


def _copy(name: str, open_file: Callable[[], IO[bytes]], folder: Path, limit: int) -> None:
    """Copies one file of at most `limit` bytes into `folder`.

    A failure to read is the source's fault and raises `AdapterError`. A failure to write is the server's, and stays an
    `OSError`.
    """

    def reading(action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            raise AdapterError(f"{name} cannot be read: {error!r}") from error

    with reading(open_file) as file, (folder / name).open("wb") as copy:
        while data := reading(partial(file.read, _MIB)):
            if copy.tell() + len(data) > limit:
                raise AdapterError(f"{name} is larger than the limit of {limit:,} bytes for this model and server")
            copy.write(data)


def stage(source: Source, folder: Path, most_weights: int) -> list[str]:
    """Copies the source's files into `folder`, and returns warnings about those that are not used."""
    notices: list[str] = []
    if source.public and source.files is None:
        inner = _subfolder(source)
        patterns = [str(inner / name) for name in (*_KNOWN, _INDEX)]
        most = most_weights + sum(SMALL_FILES.values())
        fetched = hub.fetch_public(source.location, source.revision, patterns, folder / "hub", most, AdapterError)
        source = Source(str(fetched), subfolder=source.subfolder)
    elif source.files is None and "://" not in source.location:
        notices += filter(None, [hub.check_access(source.location, source.revision, AdapterError)])
    files = list_files(source)
    for name, limit in (SMALL_FILES | {WEIGHTS: most_weights}).items():
        if name in files:
            _copy(name, files[name], folder, limit)
    notices += [f"{name} is not used: {reason}" for name, reason in _UNUSED.items() if name in files]
    if ignored := sorted(name[:80] for name in (source.files or {}).keys() - set(_KNOWN)):
        notices.append(f"These parts are not used: {', '.join(ignored)}")
    return notices
