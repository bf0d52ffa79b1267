"""`--lora-dir`: a name that is not registered is looked for among the subfolders of one folder."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from polyrank.errors import AdapterError, ConfigError
from polyrank.lora.peft.sources import CONFIG, Source
from polyrank.lora.registration import is_name
from polyrank.lora.registry.registry import AdapterRegistry


class LazyFolder:
    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder).expanduser()
        if not self._folder.is_dir():
            raise ConfigError(f"--lora-dir is {str(folder)!r}, which is not a folder")
        self._workers = ThreadPoolExecutor(2, thread_name_prefix="polyrank-lazy")
        self._lock = threading.Lock()
        self._running: dict[str, Future[None]] = {}

    def register(self, name: str, registry: AdapterRegistry) -> Future[None]:
        """Registers the subfolder with this name, once however many requests ask at the same time.

        Nothing happens if there is no such subfolder.
        """
        with self._lock:
            if name not in self._running:
                self._running[name] = self._workers.submit(self._register, name, registry)
            return self._running[name]

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _register(self, name: str, registry: AdapterRegistry) -> None:
        try:
            plain = is_name(name) and all(
                step and not step.startswith(".") and len(step.encode()) < 256 for step in name.split("/")
            )
            if plain and (self._folder / name / CONFIG).is_file() and not registry.catalog.find("", name):
                registry.register(name, Source(str((self._folder / name).absolute())), replace=False)
        except AdapterError as error:
            if not registry.catalog.find("", name):  # otherwise another caller registered the name first, which is fine
                raise AdapterError(f"The adapter {name!r} cannot be loaded: {error}", "model") from error
        finally:
            with self._lock:
                del self._running[name]
