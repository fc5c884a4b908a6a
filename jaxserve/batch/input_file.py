"""Reads the input of a batch job one line at a time, and refuses a file that holds no usable request."""

import contextlib
import hashlib
import io
import itertools
import os
import shutil
import string
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import msgspec

from jaxserve.batch.lines import MAX_LINE_BYTES, BatchRequest, InputLine, LineError, parse_request
from jaxserve.errors import StartupError

_PADDING = string.whitespace + "\ufeff"  # Files that were joined have a byte-order mark at the start of each.
_EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}'


class InputFile:
    """An open input. Making one reads it to the end, for its digest and its number of lines."""

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self.path = path
        self.status = os.fstat(file.fileno())
        # Bytes that are not UTF-8 pass through unchanged, and fail only their own line.
        self._text = io.TextIOWrapper(file, encoding="utf-8", errors="surrogateescape")
        self.num_lines = 0
        digest = hashlib.sha256()
        for line in self.lines():
            self.num_lines += 1
            digest.update(line.data + b"\n")
        self.digest = digest.hexdigest()

    def lines(self) -> Iterator[InputLine]:
        """Yields the lines that are not blank, from the first."""
        self._text.seek(0)
        positions = itertools.count()
        for number in itertools.count(1):
            text = self._read_line()
            self._require_unchanged()
            if not text:
                return
            if len(text) <= MAX_LINE_BYTES:
                text = text.strip(_PADDING)
            if text:
                yield InputLine(next(positions), number, text.encode(errors="surrogateescape"))

    def require_usable_request(self, model_names: Sequence[str]) -> None:
        """Raises StartupError if every line is bound to fail, which is a mistake in the command or the whole file."""
        first_error = None
        other_model = None
        for line in self.lines():
            try:
                model = _model_of(parse_request(line))
            except LineError as error:
                first_error = first_error or error
                continue
            if not model or model in model_names:
                return
            other_model = other_model or model[:200]
        if other_model:
            problem = f"no request in {self.path} is for {model_names[0]}"
            raise StartupError(f"{problem}; the first asks for {other_model!r}", f"--served-model-name {other_model}")
        if first_error:
            fix = f"a file in UTF-8, not UTF-16 or compressed, with one request on each line: {_EXAMPLE}"
            raise StartupError(f"{self.path} holds no batch request: {first_error}", fix)

    def _read_line(self) -> str:
        """Returns the next line. Of one that is too long, it keeps only enough to show that."""
        text = self._text.readline(MAX_LINE_BYTES + 1)
        rest = text
        while rest and not rest.endswith("\n"):
            rest = self._text.readline(MAX_LINE_BYTES)
        return text

    def _require_unchanged(self) -> None:
        now = os.fstat(self._text.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise StartupError(f"{self.path} changed while it was being read", "an input that nothing else writes to")


@contextlib.contextmanager
def open_input(path: str, temporary_folder: str | None) -> Iterator[InputFile]:
    """The path `-` is standard input. A pipe is copied to a temporary file, because an input is read more than once."""
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(open(0 if path == "-" else path, "rb"))
        except OSError as error:
            problem = f"the input {path} cannot be read: {error.strerror}"
            raise StartupError(problem, "-i with the path of a JSONL file") from None
        if not file.seekable():
            pipe = file
            file = stack.enter_context(tempfile.TemporaryFile(dir=temporary_folder))
            shutil.copyfileobj(pipe, file)
            file.flush()
        yield InputFile(path, file)


class _Body(msgspec.Struct):
    model: Any = None


def _model_of(request: BatchRequest) -> str | None:
    """Returns the model that a request names. The route reports a body that is malformed."""
    try:
        model = msgspec.json.decode(request.body, type=_Body).model
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return model if isinstance(model, str) else None
