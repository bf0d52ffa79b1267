"""`polyrank demo`: SmolVLM with three small adapters, which examples/train_demo_adapters.py trains."""

import base64
import io
import json
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import rich
from PIL import Image, ImageDraw
from rich.table import Table
from rich.text import Text

from polyrank.core.engine import Engine
from polyrank.server.app import bind, serve, url_of
from polyrank.server.auth import Keys

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ADAPTERS = Path(__file__).with_name("adapters")
UNTILED = {"do_image_splitting": False}  # one tower pass for an image, in place of up to 17

_QUESTIONS = ("What is in this picture?", "Describe the picture briefly.")


def _image_url() -> str:
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).circle((128, 128), 80, fill="red")
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _ask(url: str, question: str, model: str) -> tuple[str, Text, str]:
    content = [{"type": "image_url", "image_url": {"url": _image_url()}}, {"type": "text", "text": question}]
    body = {"model": model, "messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 32}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False).raise_for_status().json()
    usage = reply["usage"]
    answer = reply["choices"][0]["message"]["content"]
    return model, Text(answer.strip()), f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']}"


def _show(engine: Engine, url: str) -> None:
    models = [engine.name, *(adapter.name for adapter in engine.adapters())]
    print(f"\nSending an image of a red circle to {len(models)} models at once, twice.\n", flush=True)
    for question in _QUESTIONS:
        table = Table("Model", "Answer", "Cached tokens", title=question)
        with ThreadPoolExecutor(len(models)) as clients:
            for row in clients.map(partial(_ask, url, question), models):
                table.add_row(*row)
        rich.print(table)
    print(f"Requests with the image: {len(models) * len(_QUESTIONS)}. Tower runs: {engine.stats().encoder_runs}.")
    body = {"model": "pirate", "messages": [{"role": "user", "content": "What is the capital of Spain?"}]}
    data = shlex.quote(json.dumps(body | {"temperature": 0, "max_tokens": 32}))
    print("\nThe server stays up until Ctrl-C. Try:\n")
    print(f"curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d {data}\n", flush=True)


def run_demo(port: int) -> None:
    listener = bind("127.0.0.1", port, loopback_only=True)
    with listener, Engine(MODEL, served_model_name="base", mm_processor_kwargs=UNTILED) as engine:
        for folder in sorted(ADAPTERS.iterdir()):
            engine.add_adapter(folder.name, folder)
        listener.listen()  # the first requests wait here until the server takes them
        threading.Thread(target=_show, args=(engine, url_of(listener)), daemon=True).start()
        serve(engine, Keys(), listener)
