"""Appends a batch job's results to its output, after those that earlier runs of the same job have written."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import IO

import msgspec

from jaxserve.batch.identity import ID_PREFIX, JobIdentity
from jaxserve.batch.input_file import InputFile
from jaxserve.batch.lines import BatchResult
from jaxserve.errors import StartupError

_LINE_START = b'{"id":"'
_START_OVER = "another -o, or delete that file to start over"


class OutputFile:
    """An open output. It always holds the results of the input's first lines, in order, and at most one torn line."""

    def __init__(self, path: str, file: IO[bytes], identity: JobIdentity, total: int) -> None:
        """Counts the results that are there, and changes nothing unless the whole file is this job's."""
        self.path = path
        self.identity = identity
        self.num_results = 0
        self.num_failed = 0
        self._file = file
        self._total = total
        file.seek(0)
        end = 0
        while self._read_result():
            end = file.tell()
        if file.tell() > end:  # A run was killed in the middle of a line.
            file.truncate(end)

    def append(self, line: bytes, *, failed: bool) -> None:
        self._file.write(line)
        self._file.flush()
        self.num_results += 1
        self.num_failed += failed

    def _read_result(self) -> bool:
        """Counts the next line, or returns False if no whole line is left."""
        expected = _LINE_START + self.identity.result_id(self.num_results).encode() + b'"'
        line = self._file.readline(len(expected))  # A line of any other file may be huge.
        if not line:
            return False
        if self.num_results == self._total:
            raise self._foreign_line_error(line)
        if not self.num_results and not expected.startswith(line):
            raise self._foreign_line_error(line)
        if not line.endswith(b"\n"):
            line += self._file.readline()
        if not line.endswith(b"\n"):
            return False
        if not line.startswith(expected):
            raise self._foreign_line_error(line)
        try:
            result = msgspec.json.decode(line, type=BatchResult)
        except (msgspec.DecodeError, UnicodeError):
            raise self._edited_error() from None
        self.num_results += 1
        self.num_failed += result.error is not None
        return True

    def _foreign_line_error(self, line: bytes) -> StartupError:
        any_job = _LINE_START + ID_PREFIX.encode()
        same_input = any_job + self.identity.input_digest.encode()
        same_job = same_input + b"_" + self.identity.model_digest.encode()
        if self.num_results or line.startswith(same_job):
            return self._edited_error()
        if line.startswith(same_input):
            problem = f"{self.path} holds the results of another model, or of other flags for the model"
            return StartupError(problem, f"the model and flags that began it, or {_START_OVER}")
        if line.startswith(any_job):
            problem = f"{self.path} holds the results of another input, or of this one before it was edited"
            return StartupError(problem, _START_OVER)
        return StartupError(f"{self.path} exists, and is not an output of run-batch", "another -o")

    def _edited_error(self) -> StartupError:
        number = self.num_results + 1
        problem = f"line {number} of {self.path} is not as this job wrote it"
        return StartupError(problem, f"delete that line and all after it, or {_START_OVER}")


@contextlib.contextmanager
def open_output(path: str, input_file: InputFile, identity: JobIdentity) -> Iterator[OutputFile]:
    """Holds a lock on the file, which the kernel releases however the process ends."""
    existed = os.path.exists(path)
    if path == "-" or (existed and not os.path.isfile(path)):
        problem = f"the output {path} is not a regular file, which a job needs in order to go on after a stop"
        raise StartupError(problem, "-o with the path of a file, which tail -f can follow")
    if existed and os.path.samestat(os.stat(path), input_file.status):
        raise StartupError(f"the output {path} is the input itself", "another -o")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "a+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run-batch is writing {path}", "wait for it, or another -o") from None
        except OSError as error:
            problem = f"the output {path} cannot be written: {error.strerror}"
            raise StartupError(problem, "-o with a file in a folder that exists and is writable") from None
        output = OutputFile(path, file, identity, input_file.num_lines)
        try:
            yield output
        finally:
            if not existed and input_file.num_lines and not output.num_results:
                os.unlink(path)  # An empty file would look like the output of an empty job.
        os.fsync(file.fileno())
