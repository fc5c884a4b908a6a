"""Sums up a run's timings, as JSON and as a table."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jaxserve.bench.load import Timing

PERCENTILES = (50, 90, 99)
_TIMES = {
    "ttft_ms": "time to first token",
    "itl_ms": "gap between chunks",
    "tpot_ms": "time per later token",
    "e2el_ms": "whole request",
}


def summarise(timings: Sequence[Timing], output: int) -> dict[str, Any]:
    """Failed requests add to the duration, and to nothing else. `output` is the length that was asked for."""
    done = [each for each in timings if not each.error]
    seconds = max(each.ended for each in timings) - min(each.sent for each in timings)
    counts = [len(each.arrivals) if each.output_tokens is None else each.output_tokens for each in done]
    inputs = [each.input_tokens for each in done if each.input_tokens is not None]
    chunks, notes = sum(len(each.arrivals) for each in done), []
    if any(each.output_tokens is None for each in done):
        notes.append("the server reports no usage, so each chunk counts as one token")
    if short := sum(count < output for count in counts):
        notes.append(f"{short} of {len(done)} replies ended before {output} tokens")
    paced = [
        (each.arrivals, count) for each, count in zip(done, counts, strict=True) if min(count, len(each.arrivals)) > 1
    ]
    return {
        "completed": len(done),
        "failed": len(timings) - len(done),
        "duration_s": round(seconds, 4),
        "total_input_tokens": sum(inputs) if len(inputs) == len(done) else None,
        "total_output_tokens": sum(counts),
        "request_throughput": round(len(done) / seconds, 3),
        "output_throughput": round(sum(counts) / seconds, 2),
        "tokens_per_chunk": round(sum(counts) / chunks, 2) if chunks else None,
        "ttft_ms": _spread([each.arrivals[0] - each.sent for each in done]),
        "itl_ms": _spread([later - earlier for each in done for earlier, later in pairwise(each.arrivals)]),
        "tpot_ms": _spread([(arrivals[-1] - arrivals[0]) / (count - 1) for arrivals, count in paced]),
        "e2el_ms": _spread([each.ended - each.sent for each in done]),
        "errors": dict(Counter(each.error for each in timings if each.error).most_common()),
        "notes": notes,
    }


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ranks = {f"p{rank}": np.percentile(seconds, rank) for rank in PERCENTILES}
    figures = {"mean": np.mean(seconds), **ranks, "max": max(seconds)}
    return {name: round(1e3 * float(value), 3) for name, value in figures.items()}


def table(summary: dict[str, Any]) -> str:
    inputs = summary["total_input_tokens"]
    totals = {
        "requests": f"{summary['completed']} complete and {summary['failed']} failed in {summary['duration_s']:.2f} s",
        "tokens": f"{'unknown' if inputs is None else inputs} in, {summary['total_output_tokens']} out",
        "requests/s": f"{summary['request_throughput']:.2f}",
        "output tokens/s": f"{summary['output_throughput']:.1f}",
        "tokens a chunk": summary["tokens_per_chunk"] or "-",
    }
    columns = ["mean", *(f"p{rank}" for rank in PERCENTILES), "max"]
    lines = [*(f"{name:22}{value}" for name, value in totals.items()), ""]
    lines.append(f"{'milliseconds':22}" + "".join(f"{name:>10}" for name in columns))
    for key, name in _TIMES.items():
        cells = (f"{summary[key][column]:.1f}" if summary[key] else "-" for column in columns)
        lines.append(f"{name:22}" + "".join(f"{cell:>10}" for cell in cells))
    remarks = [f"note: {note}" for note in summary["notes"]]
    remarks += [f"{count} failed: {error}" for error, count in list(summary["errors"].items())[:5]]
    return "\n".join([*lines, *([""] if remarks else []), *remarks])
