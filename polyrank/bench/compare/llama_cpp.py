"""llama.cpp as a peer, and the conversion of a model and its adapters to GGUF."""

import json
import sys
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

from polyrank.bench.compare.fixtures import Fixtures, written_whole
from polyrank.bench.compare.peers import Entry, Peer, Room, cores, fastest_float, output_of
from polyrank.bench.compare.servers import HttpServer, Server
from polyrank.bench.precisions import FLOATS, Q8_0
from polyrank.bench.serving.process import Process
from polyrank.errors import ConfigError

# Runs a script once for each list of arguments, so that torch is imported only once.
_REPEAT = """
import json, os, runpy, sys
script, calls = sys.argv[1], json.load(open(sys.argv[2]))
sys.path.insert(0, os.path.dirname(script))
for arguments, draft, final in calls:
    sys.argv = [script, *arguments, "--outfile", draft]
    runpy.run_path(script, run_name="__main__")
    os.replace(draft, final)
"""


class LlamaCpp(Peer):
    """llama.cpp's server. The checkout's own scripts, run by `python`, convert every file to GGUF."""

    program = "llama.cpp"
    precisions = *FLOATS, Q8_0

    def __init__(self, entry: Entry, checkout: Path, binary: Path | None, python: Path | None) -> None:
        super().__init__(entry, fastest_float("float16"))
        self._checkout = checkout.absolute()
        self._python = python or sys.executable
        if not (checkout / "convert_hf_to_gguf.py").is_file():
            raise ConfigError(f"{checkout} is not a checkout of llama.cpp: it has no convert_hf_to_gguf.py")
        self._binary = (binary or checkout / "build" / "bin" / "llama-server").absolute()
        self.version = " ".join(output_of(self._binary, "--version").splitlines()[-2:]).removeprefix("version: ")

    def _kind(self, adapters: Sequence[str]) -> Hashable:
        return tuple(adapters)  # it takes adapters only as it starts

    def _type(self, name: str) -> str:
        """Returns a file's type in GGUF's words. Adapters are never quantised, as they are not in Polyrank."""
        is_adapter = name not in ("base", "mmproj")
        precision = fastest_float("float16") if is_adapter and self._precision == Q8_0 else self._precision
        return str(precision).replace("float", "f")

    def _file(self, fixtures: Fixtures, name: str) -> Path:
        return fixtures.folder / f"gguf-{self._type(name)}" / f"{name}.gguf"

    def _convert(self, fixtures: Fixtures, script: str, wanted: Mapping[str, Sequence[object]]) -> None:
        calls = []
        for name, arguments in wanted.items():
            file = self._file(fixtures, name)
            if not file.exists():
                file.parent.mkdir(exist_ok=True)
                words = [*map(str, arguments), "--outtype", self._type(name)]
                calls.append((words, str(file.with_suffix(".draft")), str(file)))
        if calls:
            listing = fixtures.folder / "conversions.json"
            listing.write_text(json.dumps(calls))
            log = fixtures.folder / "logs" / f"{script}.log"
            Process([self._python, "-c", _REPEAT, self._checkout / script, listing], log).finish()

    def _smallest_tiling(self, fixtures: Fixtures) -> Path:
        """Returns a copy of the model that is set to one tile an image.

        llama.cpp takes that setting from the projector's file alone.
        """
        folder = fixtures.folder / "one-tile"
        if not folder.exists():
            with written_whole(folder) as draft:
                draft.mkdir()
                for file in fixtures.model.iterdir():
                    if file.name != "preprocessor_config.json":
                        (draft / file.name).symlink_to(file)
                        continue
                    settings = json.loads(file.read_text())
                    size = {"size": settings["max_image_size"]} if "max_image_size" in settings else {}
                    (draft / file.name).write_text(json.dumps(settings | size))
        return folder

    def prepare(self, fixtures: Fixtures, adapters: Sequence[str]) -> None:
        projector = {"mmproj": [self._smallest_tiling(fixtures), "--mmproj"]} if fixtures.images else {}
        self._convert(fixtures, "convert_hf_to_gguf.py", {"base": [fixtures.model], **projector})
        wanted = {name: [fixtures.with_stacked_experts(name), "--base", fixtures.model] for name in adapters}
        self._convert(fixtures, "convert_lora_to_gguf.py", wanted)

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        command: list[object] = [self._binary, "-m", self._file(fixtures, "base"), "--offline", "-t", len(cores())]
        command += "-np", room.sequences, "-c", room.sequences * room.tokens
        command += "--cache-ram", 0  # no prompt comes twice, so saving each one's KV would only cost time
        if fixtures.images:
            command += "--mmproj", self._file(fixtures, "mmproj")
        if adapters:
            files = ",".join(str(self._file(fixtures, name)) for name in adapters)
            command += "--lora", files, "--lora-init-without-apply"
        return HttpServer(fixtures, *self._launch(fixtures, command))
