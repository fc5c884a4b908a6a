"""Summarises a benchmark's timings, as JSON and as a table."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jaxserve.bench.load import Timing

PERCENTILES = (50, 90, 99)
_LATENCY_LABELS = {
    "ttft_ms": "time to first token",
    "itl_ms": "gap between chunks",
    "tpot_ms": "time per later token",
    "e2el_ms": "whole request",
}
_MAX_ERRORS_SHOWN = 5


def summarise(timings: Sequence[Timing], output_len: int) -> dict[str, Any]:
    """Returns the figures that `--json` prints. A failed request adds to the duration, and to no other measurement."""
    completed = [timing for timing in timings if not timing.error]
    errors = Counter(timing.error for timing in timings if timing.error)
    start = min(timing.sent for timing in timings)
    end = max(timing.ended for timing in timings)
    duration = end - start

    input_counts = [timing.input_tokens for timing in completed if timing.input_tokens is not None]
    num_input_tokens = sum(input_counts) if len(input_counts) == len(completed) else None
    num_output_tokens = sum(map(_num_output_tokens, completed))
    num_chunks = sum(len(timing.arrivals) for timing in completed)
    return {
        "completed": len(completed),
        "failed": len(timings) - len(completed),
        "duration_s": round(duration, 4),
        "total_input_tokens": num_input_tokens,
        "total_output_tokens": num_output_tokens,
        "request_throughput": round(len(completed) / duration, 3),
        "output_throughput": round(num_output_tokens / duration, 2),
        "tokens_per_chunk": round(num_output_tokens / num_chunks, 2) if num_chunks else None,
        **_latencies(completed),
        "errors": dict(errors.most_common()),
        "notes": _notes(completed, output_len),
    }


def _num_output_tokens(timing: Timing) -> int:
    """Without the server's own count, each chunk counts as one token."""
    if timing.output_tokens is None:
        return len(timing.arrivals)
    return timing.output_tokens


def _latencies(completed: Sequence[Timing]) -> dict[str, dict[str, float] | None]:
    """Returns the statistics of TTFT, inter-token latency, time per output token and end-to-end latency."""
    ttft = []
    itl = []
    tpot = []
    e2el = []
    for timing in completed:
        arrivals = timing.arrivals
        ttft.append(arrivals[0] - timing.sent)
        for earlier, later in pairwise(arrivals):
            itl.append(later - earlier)
        num_tokens = _num_output_tokens(timing)
        if num_tokens > 1 and len(arrivals) > 1:
            decode_seconds = arrivals[-1] - arrivals[0]
            tpot.append(decode_seconds / (num_tokens - 1))
        e2el.append(timing.ended - timing.sent)
    return {
        "ttft_ms": _statistics_ms(ttft),
        "itl_ms": _statistics_ms(itl),
        "tpot_ms": _statistics_ms(tpot),
        "e2el_ms": _statistics_ms(e2el),
    }


def _statistics_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    statistics = {"mean": float(np.mean(seconds))}
    for percentile in PERCENTILES:
        statistics[f"p{percentile}"] = float(np.percentile(seconds, percentile))
    statistics["max"] = float(max(seconds))
    return {name: round(1e3 * value, 3) for name, value in statistics.items()}


def _notes(completed: Sequence[Timing], output_len: int) -> list[str]:
    notes = []
    if any(timing.output_tokens is None for timing in completed):
        notes.append("the server reports no usage, so each chunk counts as one token")
    num_short = sum(_num_output_tokens(timing) < output_len for timing in completed)
    if num_short:
        notes.append(f"{num_short} of {len(completed)} replies ended before {output_len} tokens")
    return notes


def table(summary: dict[str, Any]) -> str:
    """Formats the result of `summarise` for a terminal."""
    num_input_tokens = summary["total_input_tokens"]
    if num_input_tokens is None:
        num_input_tokens = "unknown"
    totals = {
        "requests": f"{summary['completed']} complete and {summary['failed']} failed in {summary['duration_s']:.2f} s",
        "tokens": f"{num_input_tokens} in, {summary['total_output_tokens']} out",
        "requests/s": f"{summary['request_throughput']:.2f}",
        "output tokens/s": f"{summary['output_throughput']:.1f}",
        "tokens a chunk": summary["tokens_per_chunk"] or "-",
    }
    lines = [f"{label:22}{value}" for label, value in totals.items()]

    columns = ["mean", *(f"p{percentile}" for percentile in PERCENTILES), "max"]
    lines.append("")
    lines.append(_table_row("milliseconds", columns))
    for key, label in _LATENCY_LABELS.items():
        statistics = summary[key]
        cells = ["-"] * len(columns)
        if statistics:
            cells = [f"{statistics[column]:.1f}" for column in columns]
        lines.append(_table_row(label, cells))

    remarks = [f"note: {note}" for note in summary["notes"]]
    errors = list(summary["errors"].items())
    for error, count in errors[:_MAX_ERRORS_SHOWN]:
        remarks.append(f"{count} failed: {error}")
    if remarks:
        lines += ["", *remarks]
    return "\n".join(lines)


def _table_row(label: str, cells: Sequence[str]) -> str:
    return f"{label:22}" + "".join(f"{cell:>10}" for cell in cells)
