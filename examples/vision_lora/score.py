"""Scores models on held-out digits or on MMMU, through a server's chat route or with transformers + PEFT.

python examples/vision_lora/score.py HuggingFaceTB/SmolVLM-256M-Instruct digits
python examples/vision_lora/score.py --peft digits-lora
python examples/vision_lora/score.py microsoft/Phi-4-multimodal-instruct --mmmu ./MMMU
"""

import argparse
import base64
import io
import itertools
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import questions
from digits import UNTILED
from PIL import Image
from questions import Question
from tqdm import tqdm

Answerer = Callable[[Question], str]
MAX_TOKENS = 16


def served(url: str, model: str, settings: dict[str, Any]) -> Answerer:
    key = os.environ.get("POLYRANK_API_KEY")
    http = httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"} if key else {}, timeout=3600)

    def part(item: str | bytes) -> dict[str, Any]:
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(item).decode()}"}}

    def answer(question: Question) -> str:
        messages = [{"role": "user", "content": list(map(part, question.parts))}]
        body = {"model": model, "messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0}
        response = http.post("/v1/chat/completions", json=body | {"mm_processor_kwargs": settings})
        if response.is_error:
            raise SystemExit(f"{question.name}: the server answered {response.status_code}: {response.text}")
        return response.json()["choices"][0]["message"]["content"]

    return answer


def with_peft(folder: str, settings: dict[str, Any]) -> Answerer:
    import torch
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForImageTextToText, AutoProcessor

    base = PeftConfig.from_pretrained(folder).base_model_name_or_path
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32), folder)
    processor = AutoProcessor.from_pretrained(base)

    def answer(question: Question) -> str:
        content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in question.parts]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [Image.open(io.BytesIO(each)) for each in question.parts if isinstance(each, bytes)]
        inputs = processor(text=text, images=images, return_tensors="pt", **settings)
        tokens = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
        return processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="the name of a served model or adapter")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--peft", metavar="FOLDER", help="also score this adapter without the server")
    parser.add_argument("--mmmu", type=Path, metavar="FOLDER", help="a copy of the MMMU/MMMU dataset")
    parser.add_argument("--count", type=int, help="how many questions (default: 200 digits, or all of MMMU)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every reply here")
    arguments = parser.parse_args()
    if not arguments.models and not arguments.peft:
        parser.error("name a model, or give --peft")
    source, settings, count = questions.digits(), UNTILED, 200
    if arguments.mmmu:
        source, settings, count = questions.mmmu(arguments.mmmu), {}, None
    asked = list(itertools.islice(source, arguments.count or count))

    runs = {name: (served(arguments.url, name, settings), 8) for name in arguments.models}
    if arguments.peft:
        runs[f"{arguments.peft} in PEFT"] = with_peft(arguments.peft, settings), 1
    replies = {}
    for name, (answer, at_once) in runs.items():
        with ThreadPoolExecutor(at_once) as pool:
            replies[name] = list(tqdm(pool.map(answer, asked), name, len(asked), leave=False))
        right = sum(map(Question.is_right, asked, replies[name]))
        print(f"{name}: {right} of {len(asked)} right ({right / len(asked):.1%})")
    if arguments.json:
        by_question = {each.name: {name: replies[name][at] for name in replies} for at, each in enumerate(asked)}
        arguments.json.write_text(json.dumps(by_question, indent=2) + "\n")


if __name__ == "__main__":
    main()
