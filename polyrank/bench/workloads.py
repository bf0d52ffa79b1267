"""Traffic for the load client."""

import random
from dataclasses import dataclass

_TOKENS = range(200, 20000)  # ordinary tokens in every vocabulary in use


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
