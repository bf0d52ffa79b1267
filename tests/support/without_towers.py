"""Multimodal checkpoints and their adapters, as they are when saved with the towers deleted or through a text class."""

import copy
import re
import shutil

import pytest

from polyrank import RequestError
from tests.support.engines import greedy, random_prompt
from tests.support.exports import renamed
from tests.support.media import ROOMY
from tests.support.pictures import picture, says
from tests.support.tiny_media import tensors_of, write_shards

TOWERS = r"vision|visual|audio_|_audio|image_embed"
DECODER = r"(model\.(language|text)_model|language_model\.model)\."


def saved_without(oracle, folder, deleted, rename=str):
    """A copy of the oracle whose checkpoint lacks the tensors that match `deleted`."""
    shutil.copytree(oracle.source, folder)
    tensors = tensors_of(folder)
    write_shards(folder, {rename(name): tensors[name] for name in tensors if not re.search(deleted, name)})
    changed = copy.copy(oracle)
    changed.source = str(folder)
    return changed


def check_text_alone(start, oracle, folder):
    """The towers are gone, though not every projector. The decoder has a text class's names, and so may adapters."""
    text = saved_without(oracle, folder / "model", TOWERS, lambda name: re.sub(f"^{DECODER}", "model.", name))
    engine = start(text, ["decoder"], **ROOMY)
    for prefix in "model.", "language_model.model.", "":
        replacement = rf"^base_model\.model\.({DECODER}|model\.)", f"base_model.model.{prefix}"
        other = renamed(oracle.adapters["decoder"], folder / f"{prefix}adapter", replacement, target_modules=".*")
        assert engine.add_adapter("other", other).digest == engine.adapter("decoder").digest
    oracle.check(engine.batch([greedy(random_prompt(9), "other", 2)])[0], "decoder")
    assert engine.modalities == ()
    with pytest.raises(RequestError, match="saved without its image tower"):
        engine.chat(says(picture(1), "?"))
