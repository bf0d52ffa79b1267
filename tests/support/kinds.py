"""An oracle for adapters that change the base model when PEFT loads them, and one adapter of each such kind."""

import contextlib
import copy
import warnings
import zlib

import peft
import torch

from tests.support.engines import greedy, together
from tests.support.oracle import MediaOracle, save_adapter

QV = ["q_proj", "v_proj"]
TRIGGER = [7, 8, 9]
ACTIVATED = {"alora_invocation_tokens": TRIGGER, "task_type": "CAUSAL_LM"}
TABLES = ["embed_tokens", "lm_head"]
BLOCKS = {"target_modules_bd_a": ["down_proj"], "target_modules_bd_b": ["q_proj"], "nblocks": 2, "match_strict": False}
# `added` resizes the vocabulary first. An index below 0 counts from its end.
KINDS = {
    "dora": {"use_dora": True, "target_modules": "all-linear"},  # vllm#6983
    "lora_bias": {"lora_bias": True},
    "tables": {"target_modules": [*TABLES, "q_proj"]},  # vllm#32599
    "added-tokens": {"modules_to_save": [*TABLES, "norm", "input_layernorm"], "added": 2},  # vllm#9280
    "copied-head": {"modules_to_save": ["lm_head"]},
    "tokens": {"trainable_token_indices": [-1, 50, -2], "added": 2},
    "blocks": {"target_modules": [*QV, "down_proj"], "use_bdlora": BLOCKS},
    "pissa": {"init_lora_weights": "pissa"},  # peft#2270
    "olora": {"init_lora_weights": "olora", "lora_alpha": 2},
    "activated": {**ACTIVATED, "target_modules": "all-linear"},
}
MORE_KINDS = {
    "bias-all": {"bias": "all"},
    "bias-lora-only": {"bias": "lora_only", "lora_bias": True},
    "dora-with-biases": {"use_dora": True, "bias": "lora_only", "use_rslora": True},
    "dora-tables": {"use_dora": True, "target_modules": TABLES, "added": 3},
    "dora-pissa": {"use_dora": True, "init_lora_weights": "pissa", "rank_pattern": {"v_proj": 3}},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"], "lora_bias": True},
    "tables-added": {"target_modules": TABLES, "added": 20, "r": 20},
    "tables-tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "copied-embedding": {"modules_to_save": ["embed_tokens"]},
    "copied-embedding-added": {"modules_to_save": ["embed_tokens"], "added": 1},
    "copied-head-added": {"modules_to_save": ["lm_head"], "added": 1},
    "copied-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "copied-head-lora-embedding": {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]},
    "only-resized": {"added": 256},
    "removed-tokens": {"added": -40, "modules_to_save": ["embed_tokens"]},
    "old-tokens": {"trainable_token_indices": list(range(30, 250))},
    "tokens-by-table": {"trainable_token_indices": {"embed_tokens": [7, 50], "lm_head": list(range(99))}},
    "tokens-lora-head": {"trainable_token_indices": list(range(99)), "target_modules": ["lm_head"]},
    "activated-with-copies": {**ACTIVATED, "lora_bias": True, "modules_to_save": ["input_layernorm", "lm_head"]},
    "activated-head": {**ACTIVATED, "target_modules": ["lm_head", "v_proj"]},
}


class KindsOracle(MediaOracle):
    """Each adapter meets a fresh copy of the model. A stack's levels may be (name, scale)."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.vocabulary, self.added = self.model.get_input_embeddings().num_embeddings, {}

    def _copy(self, added):
        model = copy.deepcopy(self.model)
        if added:
            model.resize_token_embeddings(self.vocabulary + added, mean_resizing=False)
        return model

    def make_adapter(self, name, strength=0.3, added=0, **settings):
        """Whatever PEFT would train is moved, in proportion to its size."""
        torch.manual_seed(zlib.crc32(name.encode()))
        if isinstance(indices := settings.get("trainable_token_indices"), list):
            settings["trainable_token_indices"] = [each % (self.vocabulary + added) for each in indices]
        with warnings.catch_warnings(action="ignore"):
            config = peft.LoraConfig(**{"target_modules": QV, "r": 4, "lora_alpha": 8} | settings)
            adapted = peft.get_peft_model(self._copy(added), config)
            for key, parameter in adapted.named_parameters():
                if parameter.requires_grad:
                    size = parameter.square().mean().sqrt() or (0.05 if "embedding" in key or "lm_head" in key else 0.5)
                    parameter.data += strength * size * torch.randn_like(parameter) / (3 if "magnitude" in key else 1)
            save_adapter(adapted, self.folder / name, save_embedding_layers=bool(added) or "auto")
        self.adapters[name], self.added[name] = self.folder / name, added
        return self.adapters[name]

    @contextlib.contextmanager
    def _under(self, adapter):
        levels = [adapter] if isinstance(adapter, str) else adapter or ()
        scales = dict((each, 1.0) if isinstance(each, str) else each for each in levels)
        if not scales:
            yield self.model
            return
        first, *others = scales
        with warnings.catch_warnings(action="ignore"):
            model = self._copy(sum(map(self.added.get, scales)))
            adapted = peft.PeftModel.from_pretrained(model, self.adapters[first], "number0")
            for index, name in enumerate(others, 1):
                adapted.load_adapter(self.adapters[name], f"number{index}")
                adapted.base_model.set_adapter(list(adapted.peft_config))
        for layer in (each for each in adapted.modules() if isinstance(each, peft.tuners.lora.LoraLayer)):
            for index, scale in enumerate(scales.values()):
                layer.set_scale(f"number{index}", scale)
        yield adapted


def check_kinds(engine, oracle, prompt, max_tokens=6, captured=True):
    """Every adapter and the base in one batch. Each prompt has the last token of its vocabulary."""
    names, requests = [*oracle.adapters, None], []
    for name in names:
        last = oracle.vocabulary + oracle.added.get(name, 0) - 1
        requests.append(greedy([*prompt[:4], *TRIGGER, 50, last, *prompt[4:], *TRIGGER, 60], name, max_tokens))
    replays, results = engine.stats().graph_replays, together(engine, requests)
    for result, name in zip(results, names, strict=True):
        try:
            oracle.check(result, name)
        except AssertionError as error:
            raise AssertionError(name) from error
    assert engine.widest_mix >= len(names)
    assert (engine.stats().graph_replays >= replays + max_tokens - 1) == captured
    return results
