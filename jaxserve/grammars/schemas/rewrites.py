"""Rewrites a user's schema into one that llguidance enforces, which may allow a little less and never allows more."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from jaxserve.grammars.schemas import bounds, formats, objects, patterns, property_names, unions, unique_items
from jaxserve.grammars.schemas.tree import Schema, SchemaError, SchemaTree
from jaxserve.grammars.spec import GrammarPart

MAX_DEPTH = 120  # Of nested JSON objects and lists. llguidance reads no more than 128.
WHITESPACE_OPTIONS = ("whitespace_pattern", "whitespace_flexible")  # These are llguidance's, under "x-guidance".

_CONTROL_CHARACTER = re.compile(r"\\u00[01]|\x7f")  # As `json.dumps` writes one that has no short escape.


def prepare(part: GrammarPart) -> SchemaTree:
    """Returns a part's schema, rewritten. It raises a `SchemaError` for what llguidance would enforce wrongly."""
    root: Schema = json.loads(part.text)
    _check_root(root)
    tree = SchemaTree(root)
    _check_listed_integers(tree)
    if part.closed == "arguments":
        root.setdefault("type", "object")
    if part.closed:
        objects.forbid_additional_properties(tree, throughout=part.closed == "throughout")

    # This is first, because an overlap has to be judged before any branch is narrowed.
    unions.separate_one_ofs(tree)
    patterns.replace_dot_look_aheads(tree)
    formats.replace_formats(tree)
    unions.drop_unenforceable_branches(tree)
    bounds.narrow_bounds(tree)
    objects.close_pattern_maps(tree)
    property_names.replace_property_names(tree)
    objects.remove_exhausted_patterns(tree)
    unique_items.replace_unique_items(tree, strict=part.strict)
    patterns.mend_negated_classes(tree)
    unions.drop_unknown_annotations(tree)

    unions.check_remaining_one_ofs(tree)
    objects.check_property_counts(tree)
    tree.relink()
    _forbid_respelled_names(tree)
    return tree


def _check_root(root: Schema) -> None:
    depth = sum(1 for _ in _json_levels(root))
    if depth > MAX_DEPTH:
        raise SchemaError("#", f"it is nested more than {MAX_DEPTH} levels deep; move inner parts to $defs")
    options = root.get("x-guidance")
    if isinstance(options, dict) and any(option not in WHITESPACE_OPTIONS for option in options):
        raise SchemaError("#/x-guidance", f"it may only have {' and '.join(WHITESPACE_OPTIONS)}")


def _check_listed_integers(tree: SchemaTree) -> None:
    for schema in tree.walk():
        items = itertools.chain.from_iterable(_json_levels([schema.get("const"), schema.get("enum")]))
        if any(isinstance(item, int) and abs(item) > 2**53 for item in items):
            raise tree.error(schema, "an integer above 2^53 would be rounded; make it a string")


def _forbid_respelled_names(tree: SchemaTree) -> None:
    r"""Forbids the escape \u where a listed name, spelt with it, could come again as an additional property.

    Elsewhere llguidance allows that escape only for control characters, so it stays if the schema has one.
    """
    if not any(map(objects.has_listed_and_other_names, tree.walk())):
        return
    if _CONTROL_CHARACTER.search(json.dumps(tree.root, ensure_ascii=False)):
        return
    options = tree.root.setdefault("x-guidance", {})
    if isinstance(options, dict):
        options["json_allowed_escapes"] = 'nrbtf\\"'


def _json_levels(value: Any) -> Iterator[list[Any]]:
    """Yields the values in some JSON, level by level. It does not recurse, so any depth is safe."""
    level = [value]
    while level:
        yield level
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                next_level += item.values()
            elif isinstance(item, list):
                next_level += item
        level = next_level
