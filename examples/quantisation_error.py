"""Measures how far rounding the decoder's linear layers moves a model's next-token distributions."""

import argparse
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from polyrank.models.rounding import rounded

TOPICS = ["tides", "inflation", "vaccines", "binary search", "the Roman Empire", "baking bread", "jazz", "volcanoes"]
PROMPTS = [form.format(each) for each in TOPICS for form in ("Explain {} to a student.", "Write a story about {}.")]
ANSWER_TOKENS = 96


def four_bit(matrix: Tensor, group: int) -> Tensor:
    """With a zero point, as AWQ stores it, but without calibration."""
    parts = []
    for part in matrix.split(group, dim=1):
        low, high = part.amin(1, keepdim=True).clamp(max=0), part.amax(1, keepdim=True).clamp(min=0)
        scale = ((high - low) / 15).clamp(min=1e-12)
        zero = (-low / scale).round()
        parts.append((((part / scale).round() + zero).clamp(0, 15) - zero) * scale)
    return torch.cat(parts, dim=1)


WAYS: dict[str, Callable[[Tensor], Tensor]] = {
    "int8, a scale for each output": lambda matrix: rounded(matrix, torch.int8, 127, None).dequantised(),
    "int8, groups of 128": lambda matrix: rounded(matrix, torch.int8, 127, 128).dequantised(),
    "int8, groups of 32": lambda matrix: rounded(matrix, torch.int8, 127, 32).dequantised(),
    "FP8, a scale for each output": lambda matrix: rounded(matrix, torch.float8_e4m3fn, 448, None).dequantised(),
    "4-bit, groups of 128": lambda matrix: four_bit(matrix, 128),
    "4-bit, groups of 32": lambda matrix: four_bit(matrix, 32),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().model
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = model.generate(**inputs, do_sample=False, min_new_tokens=ANSWER_TOKENS, max_new_tokens=ANSWER_TOKENS)
    texts = [row[int((mask == 0).sum()) : -1] for row, mask in zip(answers, inputs["attention_mask"], strict=True)]

    def logprobs() -> Tensor:
        return torch.cat([model(text[None], logits_to_keep=ANSWER_TOKENS).logits[0].log_softmax(-1) for text in texts])

    layers = [each for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear)]
    expected, originals = logprobs(), [layer.weight.data for layer in layers]
    for name, way in WAYS.items():
        for layer, original in zip(layers, originals, strict=True):
            layer.weight.data = way(original)
        found = logprobs()
        divergence = (expected.exp() * (expected - found)).sum(1).mean()
        agreement = (expected.argmax(1) == found.argmax(1)).float().mean()
        print(f"{name}: mean KL {divergence:.2g}, top-1 agreement {agreement:.1%} of {len(found)}", flush=True)


if __name__ == "__main__":
    main()
