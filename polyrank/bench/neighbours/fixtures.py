"""The model, the adapters and the usage records of the server that the benchmark starts."""

import itertools
import json
import string
import time
from contextlib import closing
from pathlib import Path

import transformers
from sqlalchemy import String, cast, insert, select

from polyrank.bench import random_checkpoints
from polyrank.bench.adapters import RandomAdapters
from polyrank.store.schema import requests
from polyrank.store.state import State

CONTEXT = 16384
VOCABULARY = 32768
MOST_IMAGES = 32
USAGE_RECORDS = 1 << 20
OWN_TOKENIZERS = "own-tokenizer", "own-grammar"

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": None,
}
_SPARE_TOKENS = 320  # the bytes and the special tokens


def write_model(folder: Path) -> Path:
    """Saves a tiny vision model, so that its steps hide no pause, with a tokenizer of a real size."""
    runs = (letters for length in range(2, 5) for letters in itertools.product(string.ascii_lowercase, repeat=length))
    words = ["".join(letters) for letters in itertools.islice(runs, VOCABULARY - _SPARE_TOKENS)]
    return random_checkpoints.idefics3(folder, _SHAPE, words, patch_size=4)


def write_adapters(model: Path, folder: Path) -> None:
    """Saves adapters whose tokenizers each have one token more than the base's."""
    adapters = RandomAdapters(str(model))
    for seed, name in enumerate(OWN_TOKENIZERS):
        adapters.write(folder / name, seed, rank=4)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
        tokenizer.add_special_tokens([f"<{name}>"])
        tokenizer.save(str(folder / name / "tokenizer.json"))


def write_config(file: Path, model: Path, tenants: dict[str, str], admin_key: str) -> None:
    settings = {
        "model": str(model),
        "served-model-name": "base",
        "admin-key": admin_key,
        "max-model-len": CONTEXT,
        "kv-cache-memory-bytes": 64 << 20,
        "limit-mm-per-prompt": {"image": MOST_IMAGES},
        "tenants": {name: {"keys": [key]} for name, key in tenants.items()},
    }
    file.write_text(json.dumps(settings))


def add_usage_records(state_dir: Path, tenant: str, count: int) -> None:
    """Gives a tenant at least `count` more records, by doubling one."""
    record = {"id": "old", "time": time.time(), "seconds": 1, "tenant": tenant, "adapters": [], "media": {}}
    record |= {"prompt_tokens": 1, "cached_tokens": 0, "completion_tokens": 1, "outcome": "completed"}
    copied = [column for column in requests.c if column.name not in ("number", "id")]
    with closing(State(str(state_dir), None, None)) as state, state.database.write() as connection:
        first = connection.scalar(insert(requests).values(record).returning(requests.c.number))
        copies = select(cast(requests.c.number, String), *copied).where(requests.c.number >= first)
        for _ in range((count - 1).bit_length()):
            connection.execute(insert(requests).from_select([requests.c.id, *copied], copies))
