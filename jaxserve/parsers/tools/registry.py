"""Loads the families of tool call formats, and detects which format a chat template uses.

To add a family, write a module in this folder that defines `FAMILY`, and add the module's name to `TOOL_CALL_PARSERS`.
"""

import importlib
import re

from jaxserve.config.settings import TOOL_CALL_PARSERS
from jaxserve.parsers.tools.call_format import CallFormat, FormatFamily

FAMILIES: dict[str, FormatFamily] = {
    name: importlib.import_module(f"{__package__}.{name}").FAMILY for name in TOOL_CALL_PARSERS
}

FALLBACK_FORMAT = FAMILIES["hermes"].default  # For a chat template that has no known format of its own.


def detect_format(sample: str, family_name: str | None) -> CallFormat | None:
    """Returns the format of `sample`, a call as a chat template writes it, or None if the format is unknown.

    If --tool-call-parser names a family, the sample only chooses among that family's formats.
    """
    if family_name is not None:
        family = FAMILIES[family_name]
        return _matching_format(family, sample) or family.default
    for family in FAMILIES.values():
        if call_format := _matching_format(family, sample):
            return call_format
    return None


def _matching_format(family: FormatFamily, sample: str) -> CallFormat | None:
    for call_format in family.formats:
        if re.search(call_format.template_pattern, sample):
            return call_format
    return None
