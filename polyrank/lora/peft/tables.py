"""An adapter's own embedding and head, reduced to the rows in which they differ from the base's.

PEFT saves them whole when it trained a copy, when they are LoRA targets, and when the vocabulary was resized.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from polyrank.errors import AdapterError
from polyrank.lora.layout import Layout
from polyrank.lora.peft.base import BaseTensors
from polyrank.lora.peft.saved import Saved, SavedModule
from polyrank.lora.peft.settings import Settings

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class OwnRows:
    """The rows of an embedding or head that an adapter replaces, and the tokens that they belong to."""

    tokens: Tensor
    rows: Tensor

    def then(self, later: "OwnRows") -> "OwnRows":
        """Merges two sets of rows. Where both have a token, the row of `later` wins."""
        kept = ~torch.isin(self.tokens, later.tokens)
        tokens, order = torch.cat([self.tokens[kept], later.tokens]).sort()
        return OwnRows(tokens, torch.cat([self.rows[kept], later.rows])[order])

    def over(self, base: Tensor, vocabulary: int) -> Tensor:
        """Returns the whole matrix in float32: `base`, resized to `vocabulary`, with these rows in place."""
        matrix = torch.nn.functional.pad(base.float(), (0, 0, 0, vocabulary - len(base)))
        return matrix.index_copy(0, self.tokens, self.rows.float())


def base_table(kind: str, layout: Layout, base: BaseTensors) -> Tensor:
    """Returns the base model's embedding or head. A tied head is the embedding."""
    own = base.get(f"{layout.tables[kind].module}.weight")
    return base[f"{layout.tables['embedding'].module}.weight"] if own is None else own


def _differing(matrix: Tensor, base: Tensor) -> OwnRows:
    shared = min(len(matrix), len(base))
    pairs = zip(matrix[:shared].split(_ROWS_AT_ONCE), base[:shared].split(_ROWS_AT_ONCE), strict=True)
    differs = [(ours.float() != theirs.float()).any(1) for ours, theirs in pairs]
    tokens = torch.cat([*differs, torch.ones(len(matrix) - shared, dtype=torch.bool)]).nonzero()[:, 0]
    return OwnRows(tokens, matrix[tokens])


def _trained_tokens(settings: Settings, module: SavedModule, hidden: int) -> OwnRows | None:
    if "trainable_tokens_delta" not in module:
        return None
    indices = settings.trainable_token_indices
    if isinstance(indices, dict):
        # A tied head is saved under its own name but has the embedding's tokens, so fall back on the first entry.
        own = next((tokens for name, tokens in indices.items() if module.path.endswith(name)), None)
        indices = own or next(iter(indices.values()), None)
    if not indices or len(set(indices)) < len(indices) or max(indices) >= 1 << 31:
        raise AdapterError(
            f"{module.path} has trained tokens, but trainable_token_indices does not list them once each"
        )
    return OwnRows(torch.tensor(indices), module.take("trainable_tokens_delta", len(indices), hidden))


def read_tables(saved: Saved, settings: Settings, layout: Layout, base: BaseTensors) -> tuple[int, dict[str, OwnRows]]:
    """Returns the adapter's vocabulary size, and its own rows for the embedding and the head."""
    hidden = layout.tables["embedding"].outputs
    modules = {
        kind: saved.modules.get(table.module, SavedModule(table.module))
        for kind, table in layout.tables.items()
        if kind != "head" or settings.task_type != "SEQ_CLS"  # a classifier never reaches the LM head
    }
    whole = {kind: module.take("weight", None, hidden) for kind, module in modules.items() if "weight" in module}
    originals = [
        module.take("original_module", None, hidden) for module in modules.values() if "original_module" in module
    ]
    trained = {}
    for kind, module in modules.items():
        if rows := _trained_tokens(settings, module, hidden):
            trained[kind] = rows
    if settings.trainable_token_indices and not trained:
        raise AdapterError("trainable_token_indices is set, but the adapter has no trainable_tokens_delta")
    if base.base.tied:  # a saved matrix that is not a trained copy served as both the embedding and the head
        shared = [matrix for kind, matrix in whole.items() if not settings.saves(modules[kind].path)] + originals
        if shared:
            whole = dict.fromkeys(modules, shared[0]) | whole
        if "embedding" in trained:
            trained.setdefault("head", trained["embedding"])

    sizes = {len(matrix) for matrix in whole.values()}
    for kind, role, dimension in ("embedding", "lora_A", -1), ("head", "lora_B", 0):
        if role in modules.get(kind, ()):
            _, matrix = modules[kind].tensors[role]
            sizes.add(matrix.shape[dimension])
    if len(sizes) > 1 or 0 in sizes:
        raise AdapterError(f"The adapter's embedding and head disagree on the vocabulary: {sorted(sizes)} tokens")
    highest = max((int(rows.tokens.max()) + 1 for rows in trained.values()), default=0)
    vocabulary = sizes.pop() if sizes else max(layout.vocabulary, highest)
    if highest > vocabulary:
        raise AdapterError(
            f"trainable_token_indices has token {highest - 1}, outside the adapter's {vocabulary} tokens"
        )

    tables = {}
    for kind in modules:
        own = OwnRows(torch.zeros(0, dtype=torch.int64), torch.zeros(0, hidden))
        if kind in whole:
            own = _differing(whole[kind], base_table(kind, layout, base))
        if kind in trained:
            own = own.then(trained[kind])
        if (own.tokens >= layout.vocabulary).sum() < vocabulary - layout.vocabulary:
            raise AdapterError(
                f"The adapter has {vocabulary} tokens to the base model's {layout.vocabulary}, but its {kind} lacks "
                "rows for them. Was it trained on another base model? If not, save it with save_embedding_layers=True "
                f"and {layout.tables[kind].module} in modules_to_save"
            )
        if len(own.tokens) or (kind == "head" and vocabulary < layout.vocabulary):
            tables[kind] = own
    return vocabulary, tables
