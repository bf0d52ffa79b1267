"""Reads and writes the tuned tile choices of a GPU model. `polyrank bench gpu --stage tune` finds them."""

import json
import logging
import os
import re
from pathlib import Path

import torch
import triton

from polyrank.errors import ConfigError
from polyrank.kernels.triton.tiling import CHOICES, TileTable

logger = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("tuned")
FOLDER_VARIABLE = "POLYRANK_TILES_DIR"  # a folder of the user's own tables, which come before the shipped ones


def file_name(gpu: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", gpu).strip("-") + ".json"


def find_table(gpu: str) -> TileTable:
    """Returns the table for this GPU model, or an empty one if it has none."""
    folders = [SHIPPED]
    if own := os.environ.get(FOLDER_VARIABLE):
        if not Path(own).is_dir():
            raise ConfigError(f"{FOLDER_VARIABLE} is {own!r}, which is not a folder")
        folders.insert(0, Path(own))
    for folder in folders:
        path = folder / file_name(gpu)
        if path.exists():
            logger.info("Using the tuned tiles in %s", path)
            return read_table(path)
    logger.info("No tiles have been tuned for %s, so the defaults are used", gpu)
    return {}


def read_table(path: Path) -> TileTable:
    try:
        table: TileTable = json.loads(path.read_bytes())["tiles"]
        for key, tiles in table.items():
            choices = CHOICES[key.partition(" ")[0]]
            for name, value in tiles.items():
                if type(value) is not int or value not in choices[name]:
                    raise ValueError(f"{name} of {key!r} must be one of {choices[name]}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is not a table of tuned tiles: {error!r}") from error
    return table


def add_to_table(folder: Path, gpu: str, tiles: TileTable) -> None:
    """Adds `tiles` to the GPU model's table. Its other entries are kept; those with the same key are replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / file_name(gpu)
    existing = read_table(path) if path.exists() else {}
    table = {**existing, **tiles}
    content = {"gpu": gpu, "torch": torch.__version__, "triton": triton.__version__, "tiles": table}
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
