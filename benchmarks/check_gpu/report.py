"""The report: each stage's figures, as JSON and as Markdown tables."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from check_gpu.schedule import STAGES

TABLE_HEAD = "| figure | measured | the hardware's limit | beside it |\n| --- | --- | --- | --- |"
_TIMES = ("us", "ms", "s")


@dataclass
class Figure:
    value: float | str
    unit: str = ""
    ok: bool = True
    limit: float | None = None  # The best that the GPU's bandwidth and arithmetic allow, in the same unit.
    beside: dict[str, float | str] = field(default_factory=dict)  # Other versions' figures, or the largest allowed.

    def row(self, name: str) -> str:
        measured = _format(self.value, self.unit) + ("" if self.ok else " **FAILED**")
        limit = ""
        if self.limit and not isinstance(self.value, str):
            share = self.limit / self.value if self.unit in _TIMES else self.value / self.limit
            limit = f"{_format(self.limit, self.unit)}; {share:.0%} reached"
        beside = "; ".join(f"{other} {_format(value, self.unit)}" for other, value in self.beside.items())
        cells = (cell.replace("|", "\\|") for cell in (name, measured, limit, beside))
        return f"| {' | '.join(cells)} |"


@dataclass
class StageResult:
    name: str
    device: str
    ok: bool = False
    seconds: float = 0.0
    error: str | None = "it did not finish"
    figures: dict[str, Figure] = field(default_factory=dict)

    def heading(self) -> str:
        toy = "Run on a CPU at toy size, so its figures say nothing of a GPU.\n\n" if self.device == "cpu" else ""
        return f"## {self.name}: {STAGES[self.name].about}\n\n{toy}{TABLE_HEAD}"

    def verdict(self) -> str:
        outcome = "passed" if self.ok else f"FAILED: {self.error}"
        return f"{self.name} {outcome} ({self.seconds:.0f} s)"


class Report:
    """It keeps the stages that earlier commands wrote into the same folder, unless they are run again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stages: dict[str, StageResult] = {}
        if (folder / "report.json").exists():
            for stage in json.loads((folder / "report.json").read_text())["stages"]:
                figures = {name: Figure(**figure) for name, figure in stage["figures"].items()}
                self._stages[stage["name"]] = StageResult(**stage | {"figures": figures})

    def update(self, result: StageResult) -> None:
        self._stages[result.name] = result
        stages = [self._stages[name] for name in STAGES if name in self._stages]
        self._write("report.json", json.dumps({"stages": [dataclasses.asdict(stage) for stage in stages]}, indent=1))
        self._write("report.md", "\n\n".join(map(_markdown, stages)))

    def _write(self, name: str, text: str) -> None:
        """The file is replaced whole, so that it is sound whenever the command is killed."""
        partial = self._folder / f"{name}.partial"
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(self._folder / name)


def _markdown(stage: StageResult) -> str:
    rows = [figure.row(name) for name, figure in stage.figures.items()]
    return "\n".join([stage.heading(), *rows, "", stage.verdict()])


def _format(value: float | str, unit: str) -> str:
    if isinstance(value, str):
        return value
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number} {unit}".rstrip()
