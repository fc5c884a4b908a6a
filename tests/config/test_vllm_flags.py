"""The tables of flags in docs/from-vllm.md say what the server does with each flag."""

import re
from pathlib import Path

from jaxserve.config import vllm_flags
from jaxserve.config.settings import SETTINGS, flag

PAGE = (Path(__file__).parents[2] / "docs" / "from-vllm.md").read_text(encoding="utf-8")


def table_rows(heading):
    """Returns the cells of each row of the table under this heading, without backticks."""
    section = PAGE.split(f"\n### {heading}\n")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    rows = []
    for line in lines[2:]:
        cells = line.replace("`", "").split("|")[1:-1]
        rows.append([cell.strip() for cell in cells])
    return rows


def flags_in(cell):
    return re.findall(r"--[\w-]+", cell)


def test_the_served_flags_are_the_settings():
    documented = []
    for _, flags in table_rows("Served"):
        documented += flags_in(flags)
    assert sorted(documented) == sorted(flag(name) for name in SETTINGS)


def test_each_ignored_flag_is_listed_with_its_reason():
    documented = []
    for flags, reason in table_rows("Accepted and ignored"):
        documented += [(name, reason) for name in flags_in(flags)]
    assert sorted(documented) == sorted((flag(name), reason) for name, reason in vllm_flags.IGNORED.items())


def test_each_refused_flag_is_listed_with_its_accepted_values_and_its_fix():
    documented = []
    for flags, values, fix in table_rows("Refused"):
        documented += [(name, values, fix) for name in flags_in(flags)]
    refused = [(flag(name), ", ".join(rule.accepted_values), rule.fix) for name, rule in vllm_flags.REFUSED.items()]
    assert sorted(documented) == sorted(refused)
