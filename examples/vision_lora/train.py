"""Teaches SmolVLM to read 8 x 8 handwritten digits, with a PEFT LoRA on its tower, its projector and its decoder.

    python examples/vision_lora/train.py digits-lora

Only the tower's last layers are adapted, so the others run once for a picture. That makes two cores enough.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from digits import MODEL, QUESTION, UNTILED, split
from peft import LoraConfig, get_peft_model
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor

FROZEN_LAYERS = 10  # of the tower's 12
TARGETS = r".*(vision_model\.encoder\.layers\.1[01]\..*(_proj|fc\d)|connector\..*\.proj|text_model\..*\.[qv]_proj)"
BATCH = 4


@torch.no_grad()
def through_frozen_layers(tower: Any, pixels: torch.Tensor) -> torch.Tensor:
    patches = pixels.shape[-1] // tower.patch_size
    states = tower.embeddings(pixels, torch.ones(len(pixels), patches, patches, dtype=torch.bool))
    for layer in tower.encoder.layers[:FROZEN_LAYERS]:
        states = layer(states, None)
    return states


def loss_on(model: Any, prompt: torch.Tensor, states: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    tower = model.model.vision_model
    for layer in tower.encoder.layers[FROZEN_LAYERS:]:
        states = layer(states, None)
    pictures = model.model.connector(tower.post_layernorm(states))
    tokens = torch.cat([prompt.expand(len(answers), -1), answers[:, :-1]], dim=1)
    rows = model.get_input_embeddings()(tokens)
    rows = rows.masked_scatter((tokens == model.config.image_token_id)[..., None], pictures)
    logits = model(inputs_embeds=rows, logits_to_keep=answers.shape[1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pictures", type=int, default=200)
    parser.add_argument("--steps", type=int, default=120)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(MODEL)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    examples = []
    for picture, label in tqdm(split()[0][: arguments.pictures], "Encoding"):
        inputs = processor(text=text, images=[picture], return_tensors="pt", **UNTILED)
        answer = processor.tokenizer.encode(f" {label}<end_of_utterance>", return_tensors="pt")
        examples.append((through_frozen_layers(model.model.vision_model, inputs["pixel_values"][0]), answer))

    adapted = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS, task_type="CAUSAL_LM"))
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=5e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, arguments.steps)
    rng = random.Random(0)
    for _ in (progress := tqdm(range(arguments.steps), "Training")):
        states, answers = map(torch.cat, zip(*rng.sample(examples, BATCH), strict=True))
        loss = loss_on(model, inputs["input_ids"], states, answers)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        schedule.step()
        progress.set_postfix(loss=loss.item())
    adapted.save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
