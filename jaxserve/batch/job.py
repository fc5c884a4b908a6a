"""Runs the lines of a batch job that have no result yet, many at once, and writes their results in order."""

import asyncio
import contextlib
import math

from jaxserve.batch.input_file import InputFile
from jaxserve.batch.lines import BatchRequest, BatchResult, InputLine, LineError, encode_result, parse_request
from jaxserve.batch.output_file import OutputFile
from jaxserve.batch.routes import BatchRoutes
from jaxserve.batch.scratch import EncodedResult, Scratch
from jaxserve.frontend.frontend import Frontend
from jaxserve_client.progress import ProgressMeter

_MAX_OPEN_BYTES = 64 * 2**20  # No further line is read while the open ones have this much between them.
_LINES_PER_YIELD = 1000


class BatchJob:
    """A slow line holds up only the writing. The lines after it go on running, and their results wait on disk."""

    def __init__(
        self, frontend: Frontend, input_file: InputFile, output: OutputFile, scratch: Scratch, max_open_lines: int
    ) -> None:
        self._routes = BatchRoutes(frontend)
        self._input = input_file
        self._output = output
        self._scratch = scratch
        self._max_open_lines = max_open_lines
        self._progress = ProgressMeter(input_file.num_lines, output.num_results)
        self._num_open_lines = 0
        self._num_open_bytes = 0
        self._line_ended = asyncio.Event()
        # An engine that crashes on everything blames a few requests before it is given up. So nothing is written from
        # the first line with the status 500 onwards, until another line succeeds or the job ends.
        self._first_doubtful = math.inf

    async def run(self) -> None:
        """If it raises or is cancelled, the output has only results that are final."""
        with self._progress.shown():
            try:
                async with asyncio.TaskGroup() as tasks:
                    await self._start_lines(tasks)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            self._first_doubtful = math.inf
            self._write_ready_results()

    async def _start_lines(self, tasks: asyncio.TaskGroup) -> None:
        num_done_before = self._output.num_results
        for line in self._input.lines():
            if line.position % _LINES_PER_YIELD == 0:
                await asyncio.sleep(0)  # A long run of lines that need no engine must not hold the event loop.
            if line.position < num_done_before:
                with contextlib.suppress(LineError):
                    self._read_request(line)  # A later line may repeat its custom_id.
                continue
            try:
                request = self._read_request(line)
            except LineError as error:
                error_fields = {"code": error.code, "message": str(error)}
                result_id = self._output.identity.result_id(line.position)
                self._record(line.position, BatchResult(result_id, error.custom_id, None, error_fields))
                continue
            self._num_open_lines += 1
            self._num_open_bytes += len(line.data)
            tasks.create_task(self._run_request(request, line.position, len(line.data)))
            while self._num_open_lines >= self._max_open_lines or self._num_open_bytes >= _MAX_OPEN_BYTES:
                self._line_ended.clear()
                await self._line_ended.wait()

    def _read_request(self, line: InputLine) -> BatchRequest:
        request = parse_request(line)
        first_use = self._scratch.first_use(request.custom_id, line.number)
        if first_use != line.number:
            raise LineError("duplicate_custom_id", line, f"has the custom_id of line {first_use}", request.custom_id)
        return request

    async def _run_request(self, request: BatchRequest, position: int, num_bytes: int) -> None:
        result = await self._routes.answer(request, self._output.identity.result_id(position))
        assert result.response
        if result.response.status_code == 500:
            self._first_doubtful = min(self._first_doubtful, position)
        elif result.response.status_code == 200:
            self._first_doubtful = math.inf
        self._record(position, result)
        self._num_open_lines -= 1
        self._num_open_bytes -= num_bytes
        self._line_ended.set()

    def _record(self, position: int, result: BatchResult) -> None:
        self._scratch.hold(position, EncodedResult(encode_result(result), failed=result.error is not None))
        self._progress.num_done += 1
        self._write_ready_results()

    def _write_ready_results(self) -> None:
        output = self._output
        while output.num_results < self._first_doubtful and (result := self._scratch.take(output.num_results)):
            output.append(result.line, failed=result.failed)
