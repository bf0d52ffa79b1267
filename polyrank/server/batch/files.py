"""A batch's input and output files.

Each answer is appended to the output as soon as it is whole, so the output is also the record of progress. An answer's
`id` is a digest of the model and the input line, which tells a later run whether it still answers that line.
"""

import codecs
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from polyrank.errors import ConfigError, describe

_ID_PREFIX = "batch_req_"
_ANSWER_START = b'{"id":"%s' % _ID_PREFIX.encode()

Json = dict[str, Any]


class BatchRequest(BaseModel):
    custom_id: str
    method: Literal["POST"] = "POST"
    url: str
    body: Json


class _Named(BaseModel):
    custom_id: str | None = None


class _Answer(_Named):
    id: str = Field(pattern=f"^{_ID_PREFIX}")
    error: Any


class Row(NamedTuple):
    """One line of the input. If it has a `problem`, it is no valid request."""

    id: str
    line_number: int
    offset: int
    custom_id: str | None
    problem: str | None


class _Written(NamedTuple):
    offset: int
    succeeded: bool


def _rows(file: IO[bytes], model: str) -> Iterator[Row]:
    first_lines: dict[str, int] = {}  # by custom_id
    if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        file.seek(0)
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        custom_id = None
        problem = None
        try:
            custom_id = _Named.model_validate_json(line).custom_id
            BatchRequest.model_validate_json(line)
        except ValidationError as error:
            problem = describe(error)[0]
        if custom_id is not None and first_lines.setdefault(custom_id, number) != number:
            problem = f"line {first_lines[custom_id]} has the same custom_id"
        identity = to_json([model, number if problem else None]) + line.strip()
        digest = hashlib.sha256(identity).hexdigest()[:32]
        yield Row(_ID_PREFIX + digest, number, file.tell() - len(line), custom_id, problem)


class BatchFiles:
    """Opens both files, and finds what an earlier run has answered. It keeps only the lines' places in memory."""

    def __init__(self, input_path: Path, output_path: Path, model: str) -> None:
        for path in input_path, output_path:
            if path.exists() and not path.is_file():
                raise ConfigError(f"{path} must be a regular file")
        if output_path.exists() and output_path.samefile(input_path):
            raise ConfigError("The input and the output are the same file")
        self._path = output_path.resolve()
        self._written: dict[str, _Written] = {}  # by id
        with ExitStack() as stack:
            self._input = stack.enter_context(input_path.open("rb"))
            self._output = stack.enter_context(self._path.open("a+b"))
            try:
                fcntl.flock(self._output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"Another run is writing {output_path}") from None
            self.rows = list(_rows(self._input, model))
            self._read_earlier_answers()
            self.close = stack.pop_all().close

    def unanswered(self) -> list[Row]:
        """Returns the rows that have no answer yet, or only an error."""
        return [row for row in self.rows if row.id not in self._written or not self._written[row.id].succeeded]

    def request(self, row: Row) -> BatchRequest:
        self._input.seek(row.offset)
        try:
            return BatchRequest.model_validate_json(self._input.readline())
        except ValidationError:
            raise ConfigError("The input changed while the batch was running") from None

    def write(self, row: Row, response: Json | None, error: Json | None) -> None:
        offset = self._output.seek(0, os.SEEK_END)
        answer = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
        self._output.write(to_json(answer) + b"\n")
        self._output.flush()
        self._written[row.id] = _Written(offset, succeeded=not error)

    def finish(self) -> None:
        """Replaces the output with one that has the latest answer to each row, in the input's order."""
        with tempfile.TemporaryDirectory(dir=self._path.parent, prefix=".polyrank-") as folder:
            ordered_path = Path(folder) / self._path.name
            with ordered_path.open("wb") as ordered:
                for row in self.rows:
                    self._output.seek(self._written[row.id].offset)
                    ordered.write(self._output.readline())
                ordered.flush()
                os.fsync(ordered.fileno())
            shutil.copymode(self._path, ordered_path)
            ordered_path.replace(self._path)

    def _read_earlier_answers(self) -> None:
        """Refuses an output that holds anything else than this batch's answers, since `finish` would drop that."""
        advice = "Name another output, or delete this one"
        custom_ids = {row.custom_id for row in self.rows}
        offset = self._output.seek(0)
        for number, line in enumerate(self._output, 1):
            if not line.endswith(b"\n") and _ANSWER_START.startswith(line[: len(_ANSWER_START)]):
                self._output.truncate(offset)  # the last run was killed within this line
                return
            try:
                answer = _Answer.model_validate_json(line)
            except ValidationError:
                raise ConfigError(f"Line {number} of {self._path} was not written by run-batch. {advice}") from None
            if not answer.error and answer.custom_id not in custom_ids:
                raise ConfigError(f"{self._path} answers {answer.custom_id!r}, which is not in the input. {advice}")
            self._written[answer.id] = _Written(offset, succeeded=not answer.error)
            offset += len(line)
