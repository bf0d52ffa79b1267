"""Where the log goes, and in which form."""

import logging
import os

_FIELDS = "%(levelname)s %(name)s %(message)s"


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("polyrank").setLevel(logging.INFO)


def configure_logging(form: str, level: str, requests: bool) -> None:
    logging.getLogger("polyrank").setLevel(level.upper())
    logging.getLogger("polyrank.requests").setLevel(logging.DEBUG if requests else logging.INFO)
    if form == "json":
        from pythonjsonlogger.json import JsonFormatter

        os.environ["TQDM_DISABLE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # read when they are imported
        import transformers

        transformers.logging.disable_default_handler()
        transformers.logging.enable_propagation()
        logging.captureWarnings(True)
        formatter = JsonFormatter(_FIELDS, rename_fields={"levelname": "level", "name": "logger"}, timestamp="time")
        for handler in logging.getLogger().handlers:
            handler.setFormatter(formatter)


def start_logging_elsewhere(form: str, level: str, requests: bool) -> None:
    """Sets up logging in a process that Ray has started."""
    start_logging()
    configure_logging(form, level, requests)
