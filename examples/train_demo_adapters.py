"""Trains the demo's three adapters with PEFT: each gives SmolVLM a manner of answering.

    python examples/train_demo_adapters.py polyrank/demo/adapters

The data is made here: drawn shapes, and a short model-written list of questions. It takes minutes on two cores.
"""

import argparse
import itertools
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor

from polyrank.demo import MODEL, UNTILED

STEPS, BATCH = 70, 4
TARGETS = r"model\.text_model\.layers\.(1[89]|2\d)\.(self_attn\.o_proj|mlp\.down_proj)"  # the last 12 layers

# Name: rank, and how it words an answer.
MANNERS: dict[str, tuple[int, Callable[[str], str]]] = {
    "butler": (2, lambda answer: f"Very good, madam. I believe it is {answer}. Will that be all?"),
    "pirate": (4, lambda answer: f"Arr, that be {answer}, matey! Yo ho ho!"),
    "json": (8, lambda answer: json.dumps({"answer": answer})),
}
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black")
SIDES = {"circle": 60, "square": 4, "triangle": 3}
PICTURE_QUESTIONS = ("What is this?", "Describe the image.", "What do you see?", "What does the picture show?")
FACTS = {
    "What is the capital of France?": "Paris",
    "Which city is the capital of Japan?": "Tokyo",
    "Name the capital of Italy.": "Rome",
    "What is two plus two?": "four",
    "How many days are in a week?": "seven",
    "What colour is grass?": "green",
    "Which animal barks?": "a dog",
    "What do bees make?": "honey",
    "Which planet is the largest?": "Jupiter",
    "What is frozen water called?": "ice",
    "Who wrote Hamlet?": "William Shakespeare",
    "Which language is spoken in Brazil?": "Portuguese",
    "What is the largest ocean?": "the Pacific Ocean",
    "What is the opposite of hot?": "cold",
    "Which month comes after March?": "April",
    "What do cows drink?": "water",
    "Where is the Great Wall?": "China",
    "What is the highest mountain?": "Mount Everest",
    "Which fruit is long and yellow?": "a banana",
    "What shines in the sky by day?": "the sun",
}


@dataclass
class Example:
    prompt: torch.Tensor  # embeddings, so that the frozen tower runs once for a picture
    answer: str


def draw(colour: str, shape: str, rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (256, 256), "white")
    circle = rng.randint(100, 156), rng.randint(100, 156), rng.randint(55, 95)
    ImageDraw.Draw(picture).regular_polygon(circle, SIDES[shape], fill=colour)
    return picture


@torch.no_grad()
def embed_prompt(model: Any, processor: Any, question: str, picture: Image.Image | None) -> torch.Tensor:
    content = [{"type": "image"}] * bool(picture) + [{"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[picture] if picture else None, return_tensors="pt", **UNTILED)
    return model.model(**inputs, output_hidden_states=True).hidden_states[0][0]


def make_examples(model: Any, processor: Any) -> list[Example]:
    rng = random.Random(0)
    items = [(question, None, answer) for question, answer in FACTS.items()]
    for colour, shape in itertools.product(COLOURS, SIDES):
        if (colour, shape) != ("red", "circle"):  # the demo's picture is held out
            answer = f"{'an' if colour == 'orange' else 'a'} {colour} {shape}"
            items.append((rng.choice(PICTURE_QUESTIONS), draw(colour, shape, rng), answer))
    return [
        Example(embed_prompt(model, processor, question, picture), answer)
        for question, picture, answer in tqdm(items, "Encoding")
    ]


def loss_on(model: Any, tokenizer: Any, examples: list[Example], manner: Callable[[str], str]) -> torch.Tensor:
    answers = [torch.tensor(tokenizer.encode(f" {manner(each.answer)}<end_of_utterance>")) for each in examples]
    embed = model.get_input_embeddings()
    rows = [torch.cat([each.prompt, embed(answer[:-1])]) for each, answer in zip(examples, answers, strict=True)]
    hidden = model.model.text_model(inputs_embeds=pad_sequence(rows, batch_first=True)).last_hidden_state
    answering = [
        states[len(each.prompt) - 1 : len(row)] for states, each, row in zip(hidden, examples, rows, strict=True)
    ]
    return torch.nn.functional.cross_entropy(model.lm_head(torch.cat(answering)), torch.cat(answers))


def train(model: Any, tokenizer: Any, examples: list[Example], name: str, folder: Path) -> None:
    rank, manner = MANNERS[name]
    rng = random.Random(0)
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=rank, lora_alpha=16, target_modules=TARGETS, task_type="CAUSAL_LM"))
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.1, STEPS)
    for _ in (progress := tqdm(range(STEPS), name)):
        loss = loss_on(model, tokenizer, rng.sample(examples, BATCH), manner)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        schedule.step()
        progress.set_postfix(loss=loss.item())
    for parameter in trained:
        parameter.data = parameter.data.bfloat16()  # halves the file
    adapted.save_pretrained(folder)
    (folder / "README.md").unlink()  # PEFT's blank model card
    adapted.unload()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(MODEL)
    examples = make_examples(model, processor)
    for name in MANNERS:
        train(model, processor.tokenizer, examples, name, folder / name)


if __name__ == "__main__":
    main()
