"""Traffic for the load client, and seeded adapters to aim it at."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from polyrank.errors import ConfigError

_TOKENS = range(200, 20000)  # ordinary tokens in every vocabulary in use
_SPREAD = 0.1  # of the adapters' weights: enough to change a greedy answer


@dataclass(frozen=True)
class Workload:
    requests: int = 32
    concurrency: int = 16
    adapters: int = 16  # taken in turn; 0 for the base model
    prompt_tokens: int = 128
    output_tokens: int = 64

    def prompts(self, seed: int) -> list[list[int]]:
        """Token ids, so that every server computes the same amount."""
        generator = random.Random(seed)
        return [generator.choices(_TOKENS, k=self.prompt_tokens) for _ in range(self.requests)]


WORKLOADS = {
    "mixed": Workload(),
    "base": Workload(adapters=0),
    "single": Workload(requests=4, concurrency=1, adapters=1),
}


def write_adapters(model: str, folder: Path, count: int, rank: int) -> list[Path]:
    """PEFT folders a0, a1, ... with random, non-zero weights on every linear layer of a text model's decoder."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(model, trust_remote_code=False)
            skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{model} cannot be opened as a text model: {error}") from error
    linears = {
        name: module
        for name, module in skeleton.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({name.rpartition(".")[2] for name in linears}),
    }
    folders = [folder / f"a{index}" for index in range(count)]
    for index, each in enumerate(folders):
        generator = torch.Generator().manual_seed(index)
        tensors = {
            f"base_model.model.{name}.lora_{matrix}.weight": _SPREAD * torch.randn(shape, generator=generator)
            for name, linear in linears.items()
            for matrix, shape in (("A", (rank, linear.in_features)), ("B", (linear.out_features, rank)))
        }
        each.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, each / "adapter_model.safetensors")
        (each / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    return folders
