"""A program that puts OpenAI's streamed completions route in front of mistral.rs's Python package.

It runs in that package's environment, so it imports nothing of Polyrank's.
"""

import argparse
import contextlib
import json
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_BASE = "base"
_PROMPT_ALONE = "{{ messages[0]['content'] }}"  # only chats can be streamed, so this template makes one a completion


def _open_runner(arguments: argparse.Namespace) -> Any:
    from mistralrs import ModelDType, Runner, Which

    dtypes = {"bfloat16": ModelDType.BF16, "float16": ModelDType.F16, "float32": ModelDType.F32}
    quantised = arguments.precision not in dtypes
    model = {"model_id": arguments.model, "dtype": ModelDType.F32 if quantised else dtypes[arguments.precision]}
    if arguments.max_adapters:
        which = Which.Lora(**model, max_adapters=arguments.max_adapters, max_rank=arguments.max_rank)
    else:
        which = Which.Plain(**model)
    with tempfile.NamedTemporaryFile("w", suffix=".jinja") as template:
        template.write(_PROMPT_ALONE)
        template.flush()
        return Runner(
            which,
            max_seqs=arguments.max_seqs,
            prefix_cache_n=0,  # no prompt comes twice
            token_source="none",
            jinja_explicit=template.name,
            in_situ_quant=arguments.precision.upper() if quantised else None,
        )


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.runner = _open_runner(arguments)
        self.lock = threading.Lock()  # the runner takes one call at a time, but its streams can be read side by side
        super().__init__((arguments.host, arguments.port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def _begin(self, status: int, content_type: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()

    def _reply(self, status: int, body: object) -> None:
        self._begin(status)
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self) -> None:
        pages = {"/health": {}, "/v1/models": {"data": [{"id": _BASE}]}}
        self._reply(200 if self.path in pages else 404, pages.get(self.path, {}))

    def do_POST(self) -> None:
        routes = {"/v1/completions": self._complete, "/v1/load_lora_adapter": self._load}
        if self.path not in routes:
            self._reply(404, {})
            return
        with contextlib.suppress(ConnectionError):  # dropping the stream aborts the request
            try:
                routes[self.path](json.loads(self.rfile.read(int(self.headers["content-length"]))))
            except ValueError as error:
                self._reply(400, {"error": str(error)})

    def _load(self, body: dict[str, Any]) -> None:
        with self.server.lock:
            self.server.runner.load_lora_adapter(body["lora_name"], body["lora_path"])
        self._reply(200, {})

    def _complete(self, body: dict[str, Any]) -> None:
        from mistralrs import ChatCompletionRequest

        request = ChatCompletionRequest(
            messages=body["prompt"],
            model="default",
            max_tokens=body["max_tokens"],
            temperature=body["temperature"],
            ignore_eos=body["ignore_eos"],
            stream=True,
            adapter=None if body["model"] == _BASE else body["model"],
        )
        with self.server.lock:
            stream = self.server.runner.send_chat_completion_request(request)
        self._begin(200, "text/event-stream")
        try:
            for chunk in stream:
                event: dict[str, Any] = {"choices": [{"text": chunk.choices[0].delta.content}]}
                if usage := chunk.usage:
                    event["usage"] = {name: getattr(usage, name) for name in ("prompt_tokens", "completion_tokens")}
                self._send_event(event)
        except ValueError as error:
            self._send_event({"error": str(error)})

    def _send_event(self, event: object) -> None:
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--precision", required=True)
    parser.add_argument("--max-seqs", type=int, required=True)
    parser.add_argument("--max-adapters", type=int, default=0)
    parser.add_argument("--max-rank", type=int)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    _Server(parser.parse_args()).serve_forever()


if __name__ == "__main__":
    main()
