"""Enforces `uniqueItems` where the items have few values, by listing every array without a repeated item."""

import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any

from jaxserve.grammars.schemas.alternatives import Flattener, exact_values, types_of
from jaxserve.grammars.schemas.tree import Schema, SchemaTree, add_constraint, count_of

_MAX_ORDERED_ARRAYS = 326  # All the arrays of 5 values, in any order.
_MAX_ARRAYS = 1024  # All the arrays of 10 values, in one order.
# llguidance refuses a schema that takes it over 50,000 steps to read, and an item of a listed array takes about two.
_MAX_ITEMS_IN_SCHEMA = 16_000
_CHARACTERS_PER_ITEM = 50  # A longer value counts as several items, so that the grammar's text stays small too.

_Arrange = Callable[[list[Any], int], Iterable[tuple[Any, ...]]]


def replace_unique_items(tree: SchemaTree, *, strict: bool) -> None:
    """Removes each `uniqueItems`. Where it cannot be enforced, it is ignored, or with `strict` it is an error."""
    flattener = Flattener(tree)
    budget = _MAX_ITEMS_IN_SCHEMA
    known: dict[str, Schema] = {}  # Arrays with the same values and lengths share one enumeration.
    for schema in tree.walk():
        if not isinstance(schema.get("uniqueItems"), bool):
            continue
        is_unique = schema.pop("uniqueItems")
        if not is_unique or count_of(schema, "maxItems", 2) < 2 or "array" not in types_of((schema,)):
            continue

        values = _item_values(flattener, schema)
        if values is not None:
            longest = min(count_of(schema, "maxItems", len(values)), len(values))
            lengths = range(count_of(schema, "minItems", 0), longest + 1)
            if not lengths:
                raise tree.error(schema, f"minItems is more than the {longest} unique items that fit; lower it")
            key = json.dumps([values, lengths[0], lengths[-1]])
            if key not in known and (arrays := _list_arrays(values, lengths, budget)):
                known[key] = {"enum": arrays}
                budget -= _cost(values, arrays)
            if key in known:
                _limit_to(tree, schema, known[key])
                continue
        if strict:
            problem = "uniqueItems can be enforced only for a small enum of items; leave it out, or turn strict off"
            raise tree.error(schema, problem)


def _item_values(flattener: Flattener, schema: Schema) -> list[Any] | None:
    if "prefixItems" in schema:
        return None
    alternatives = flattener.exact_alternatives(schema.get("items"))
    return None if alternatives is None else exact_values(alternatives)


def _list_arrays(values: list[Any], lengths: range, budget: int) -> list[list[Any]] | None:
    """Returns the arrays in every order if they are few, or else in the order of `values`, or else None."""
    choices: list[tuple[_Arrange, int]] = [
        (itertools.permutations, _MAX_ORDERED_ARRAYS),
        (itertools.combinations, _MAX_ARRAYS),
    ]
    for arrange, limit in choices:
        arrangements = itertools.chain.from_iterable(arrange(values, length) for length in lengths)
        arrays = [list(each) for each in itertools.islice(arrangements, limit + 1)]
        if len(arrays) <= limit and _cost(values, arrays) <= budget:
            return arrays
    return None


def _cost(values: list[Any], arrays: list[list[Any]]) -> int:
    longest_value = max((len(json.dumps(value)) for value in values), default=0)
    num_items = len(arrays) + sum(map(len, arrays))
    return num_items * (1 + longest_value // _CHARACTERS_PER_ITEM)


def _limit_to(tree: SchemaTree, schema: Schema, enumeration: Schema) -> None:
    """Replaces the keywords for a schema's arrays with an enumeration. Values of its other types stay allowed."""
    other_types = sorted(types_of((schema,)) - {"array"})
    branches = [tree.share(enumeration)]
    if other_types:
        branches.append({"type": other_types})
    else:
        schema.pop("type", None)  # llguidance would intersect it with every array again, for each use.
    for keyword in ("items", "minItems", "maxItems"):
        schema.pop(keyword, None)
    add_constraint(schema, "anyOf", branches)
