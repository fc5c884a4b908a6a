"""Decides which properties an object may have, and refuses objects that would fail in mid-reply."""

import itertools

from jaxserve.grammars.matching import can_start_with, select_valid
from jaxserve.grammars.schemas.alternatives import Conjunction, Flattener, is_annotation
from jaxserve.grammars.schemas.tree import (
    APPLICATORS,
    Schema,
    SchemaTree,
    count_of,
    list_of,
    mapping_of,
    required_names,
)

MAX_OPTIONAL_PROPERTIES = 1000  # That may come next at one place in a reply. The parser has items for each of them.

# With any of these, an object may have properties that its "properties" does not list.
_EXTENDING_KEYWORDS = ("additionalProperties", "patternProperties", "minProperties", *APPLICATORS)


def forbid_additional_properties(tree: SchemaTree, *, throughout: bool) -> None:
    """Limits the root object, or with `throughout` every object, to the properties that it lists.

    An object is left alone if anything else may give it properties, as the other members of an allOf do.
    """
    schemas = tree.walk() if throughout else [tree.root]
    members = [member for schema in schemas for member in list_of(schema, "allOf") if isinstance(member, dict)]
    in_all_of = {*map(id, members), *(id(tree.target(member)) for member in members)}
    for schema in schemas:
        if id(schema) in in_all_of or any(keyword in schema for keyword in _EXTENDING_KEYWORDS):
            continue
        if isinstance(properties := schema.get("properties"), dict):
            requires_unlisted = any(name not in properties for name in required_names(schema))
            schema["additionalProperties"] = requires_unlisted


def close_pattern_maps(tree: SchemaTree) -> None:
    """Limits an object that has only `patternProperties` to the names that match.

    That is how pydantic writes a dict whose keys have a pattern, and it accepts no other key.
    """
    combined: set[int] = set()  # The schemas that another schema gives further names to.
    for _, alternative in _all_alternatives(tree):
        naming = [part for part in alternative if listed_names(part) or "patternProperties" in part]
        if len(naming) > 1:
            combined.update(map(id, naming))
    for schema in tree.walk():
        is_map = mapping_of(schema, "patternProperties") and not listed_names(schema)
        if is_map and "additionalProperties" not in schema and id(schema) not in combined:
            schema["additionalProperties"] = False
            tree.mark_narrowed(schema)


def remove_exhausted_patterns(tree: SchemaTree) -> None:
    """Removes from `patternProperties` each pattern that matches only listed names, and lists its schema under those.

    llguidance would allow a comma after the listed properties, and then find no name to go on with.
    """
    tried = set()
    for _, alternative in _all_alternatives(tree):
        for part in alternative:
            for pattern in list(mapping_of(part, "patternProperties")):
                names = [name for each in alternative for name in listed_names(each)]
                if (attempt := (id(part), pattern, *names)) in tried:
                    continue
                tried.add(attempt)
                if _matches_only(pattern, names):
                    list_pattern_matches(tree, part, pattern, names)
                    del part["patternProperties"][pattern]


def check_property_counts(tree: SchemaTree) -> None:
    """Refuses a minProperties that a repeated name could satisfy, and too many optional properties."""
    openings: dict[int, dict[tuple[int, ...], int]] = {}  # For each schema, the names that may start each alternative.
    for schema, alternative in _all_alternatives(tree):
        runs = _optional_runs(alternative)
        listing_parts = tuple(id(part) for part in alternative if "properties" in part)
        openings.setdefault(id(schema), {})[listing_parts] = runs[0]
        _check_optional_count(tree, schema, max(runs))

        fewest = max(count_of(part, "minProperties", 0) for part in alternative)
        names = {name for part in alternative for name in listed_names(part)}
        names -= {name for part in alternative for name in _forbidden_names(part)}
        if fewest - len(names) > 1:
            problem = f"minProperties of {fewest} cannot be enforced, since a name could repeat"
            raise tree.error(schema, f"{problem}; list the names in required, or lower it to {len(names) + 1}")
    for schema in tree.walk():
        _check_optional_count(tree, schema, sum(openings.get(id(schema), {}).values()))


def listed_names(schema: Schema) -> list[str]:
    """Returns once each name in `properties` or in `required`."""
    return list(dict.fromkeys([*mapping_of(schema, "properties"), *required_names(schema)]))


def has_listed_and_other_names(schema: Schema) -> bool:
    has_own_schemas = "properties" in schema or "patternProperties" in schema
    return has_own_schemas and schema.get("additionalProperties") is not False


def list_pattern_matches(tree: SchemaTree, schema: Schema, pattern: str, names: list[str]) -> None:
    """Applies one of a schema's `patternProperties` to those names that it matches, within `properties`."""
    matches = select_valid({"type": "string", "pattern": pattern}, names)
    if matches is None:
        raise tree.error(schema, "a pattern in patternProperties is invalid or has look-around; rewrite it")
    if not matches or not isinstance(properties := schema.setdefault("properties", {}), dict):
        return
    for name in dict.fromkeys(matches):
        value_schema = tree.share(schema["patternProperties"][pattern])
        if name in properties:
            value_schema = {"allOf": [properties[name], value_schema]}
        properties[name] = value_schema


def _all_alternatives(tree: SchemaTree) -> list[tuple[Schema, Conjunction]]:
    """Returns the alternatives of every schema that is not itself part of another's, each after its schema."""
    flattener = Flattener(tree)
    found = []
    inner: set[int] = set()
    targets: set[int] = set()
    for schema in tree.walk():
        if id(schema) in inner:
            continue
        if _is_plain_reference(schema):  # All such references to one target have the same alternatives.
            if id(tree.target(schema)) in targets:
                continue
            targets.add(id(tree.target(schema)))
        for alternative in flattener.alternatives(schema) or [(schema,)]:
            found.append((schema, alternative))
            inner.update(map(id, alternative))
    return found


def _is_plain_reference(schema: Schema) -> bool:
    return [keyword for keyword in schema if not is_annotation(keyword)] == ["$ref"]


def _forbidden_names(schema: Schema) -> list[str]:
    return [name for name, value in mapping_of(schema, "properties").items() if value is False]


def _matches_only(pattern: str, names: list[str]) -> bool:
    other_names = {
        "type": "object",
        "properties": dict.fromkeys(names, False),
        "patternProperties": {pattern: True},
        "additionalProperties": False,
    }
    return can_start_with(other_names, '{"') is False


def _optional_runs(alternative: Conjunction) -> list[int]:
    """Returns the number of optional properties before, between and after the required ones."""
    required = {name for part in alternative for name in required_names(part)}
    names = dict.fromkeys(itertools.chain.from_iterable(mapping_of(part, "properties") for part in alternative))
    runs = [0]
    for name in names:
        if name in required:
            runs.append(0)
        else:
            runs[-1] += 1
    return runs


def _check_optional_count(tree: SchemaTree, schema: Schema, count: int) -> None:
    if count > MAX_OPTIONAL_PROPERTIES:
        problem = f"{count} optional properties may come at one place, and the limit is {MAX_OPTIONAL_PROPERTIES}"
        raise tree.error(schema, f"{problem}; require some, or group them in nested objects")
