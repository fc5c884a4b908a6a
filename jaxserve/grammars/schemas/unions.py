"""Rewrites unions: a oneOf whose branches cannot overlap becomes an anyOf, which keeps only enforceable branches."""

from collections import Counter
from typing import Any

from jaxserve.grammars.schemas import patterns
from jaxserve.grammars.schemas.alternatives import (
    TYPES,
    UNENFORCEABLE_KEYWORDS,
    Conjunction,
    Flattener,
    identity_of,
    is_annotation,
    possible_values,
    type_of,
    types_of,
)
from jaxserve.grammars.schemas.tree import Schema, SchemaTree, add_constraint, list_of, mapping_of, required_names

OVERLAP = "oneOf constraints are not supported where the alternatives may overlap; use anyOf"

# An alternative of a oneOf, after the index of the branch that it comes from.
_BranchAlternative = tuple[int, Conjunction]


def separate_one_ofs(tree: SchemaTree) -> None:
    """Turns each oneOf into an anyOf if no value can fit two of its branches, once any tag is required."""
    flattener = Flattener(tree)
    separable = [schema for schema in tree.walk() if list_of(schema, "oneOf") and _separate(tree, flattener, schema)]
    for schema in separable:
        if "anyOf" in schema:
            add_constraint(schema, "anyOf", schema.pop("oneOf"))
            continue
        # The keywords keep their order, since it decides the order of the properties in a reply.
        renamed = {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in schema.items()}
        schema.clear()
        schema.update(renamed)


def drop_unenforceable_branches(tree: SchemaTree) -> None:
    """Removes the branches of each anyOf that no grammar can enforce, unless no value but null would be left."""
    flattener = Flattener(tree)

    def is_unenforceable(branch: Any) -> bool:
        alternatives = flattener.alternatives(branch)
        return bool(alternatives) and all(any(map(_has_unenforceable_keyword, each)) for each in alternatives or ())

    def is_only_null(branch: Any) -> bool:
        alternatives = flattener.alternatives(branch)
        return alternatives is not None and all(types_of(each) <= {"null"} for each in alternatives)

    for schema in tree.walk():
        branches = list_of(schema, "anyOf")
        kept = [branch for branch in branches if not is_unenforceable(branch)]
        if len(kept) < len(branches) and not all(map(is_only_null, kept)):
            schema["anyOf"] = kept
            tree.mark_narrowed(schema)


def drop_unknown_annotations(tree: SchemaTree) -> None:
    """Removes annotations such as `discriminator` from beside a reference or a union.

    llguidance takes a keyword that it does not know for a constraint, and allows none beside a recursive reference.
    """
    known = ("id", "title", "description", "default", "examples", "definitions", "x-guidance")
    for schema in tree.walk():
        if "$ref" in schema or "anyOf" in schema:
            for keyword in list(schema):
                if is_annotation(keyword) and keyword not in known and not keyword.startswith("$"):
                    del schema[keyword]


def check_remaining_one_ofs(tree: SchemaTree) -> None:
    """Refuses a oneOf that is left to llguidance if a rewrite may have hidden an overlap of its branches."""
    checked: set[int] = set()
    for schema in tree.walk():
        if "oneOf" not in schema or id(schema) in checked:
            continue
        within = tree.walk(branch for branch in list_of(schema, "oneOf") if isinstance(branch, dict))
        if any(map(tree.is_narrowed, within)):
            raise tree.error(schema, OVERLAP)
        checked.update(map(id, within))


def _has_unenforceable_keyword(schema: Schema) -> bool:
    return not UNENFORCEABLE_KEYWORDS.isdisjoint(schema) or patterns.is_unenforceable(schema.get("pattern"))


def _separate(tree: SchemaTree, flattener: Flattener, schema: Schema) -> bool:
    """Says whether a oneOf's branches exclude each other. If a tag tells them apart, it is made required."""
    members: list[_BranchAlternative] = []
    for index, branch in enumerate(schema["oneOf"]):
        alternatives = flattener.alternatives(branch)
        if alternatives is None:
            return False
        members += [(index, alternative) for alternative in alternatives]

    outer_types = types_of((schema,))
    by_type: dict[str, list[_BranchAlternative]] = {name: [] for name in TYPES}
    for member in members:
        for name in types_of(member[1]) & outer_types:
            by_type[name].append(member)

    objects = by_type.pop("object")
    others_differ = all(_values_differ(same_type, name) for name, same_type in by_type.items())
    objects_differ = _values_differ(objects, "object") or _required_names_differ(objects)
    if others_differ and objects_differ and "discriminator" not in schema:
        return True
    if others_differ:
        return _require_tag(tree, flattener, schema, objects) or objects_differ
    # Branches that name no type overlap in every other type, so a reply has to be an object.
    if len(objects) == len(members) and _require_tag(tree, flattener, schema, objects):
        schema["type"] = "object"
        tree.mark_narrowed(schema)
        return True
    return False


def _values_differ(members: list[_BranchAlternative], type_name: str) -> bool:
    """Says whether each value of one type can come from one branch at most."""
    if len({index for index, _ in members}) < 2:
        return True
    branch_of: dict[str, int] = {}
    for index, alternative in members:
        values = possible_values(alternative)
        if values is None:
            return False
        for value in values:
            if type_of(value) == type_name and branch_of.setdefault(identity_of(value), index) != index:
                return False
    return True


def _required_names_differ(objects: list[_BranchAlternative]) -> bool:
    """Says whether all the objects are closed, and each requires a property that no other has."""
    num_uses: Counter[str] = Counter()
    for _, alternative in objects:
        closed = [part for part in alternative if part.get("additionalProperties") is False]
        if not closed or "patternProperties" in closed[0]:
            return False
        num_uses.update(mapping_of(closed[0], "properties").keys())

    def has_own_name(alternative: Conjunction) -> bool:
        return any(num_uses[name] == 1 for part in alternative for name in required_names(part))

    return all(has_own_name(alternative) for _, alternative in objects)


def _require_tag(tree: SchemaTree, flattener: Flattener, schema: Schema, objects: list[_BranchAlternative]) -> bool:
    """Finds a property whose value tells the branches apart, and requires it. Returns False if there is none.

    The tag is required in the definition itself, because llguidance allows no keyword beside a recursive reference.
    """
    if not objects:
        return False
    names = [name for part in objects[0][1] for name in mapping_of(part, "properties")]
    if (declared := mapping_of(schema, "discriminator").get("propertyName")) in names:
        names.insert(0, declared)

    for name in names:
        owners = _find_tag_owners(flattener, objects, name)
        if owners is None:
            continue
        for (_, alternative), owner in zip(objects, owners, strict=True):
            parts = (schema, *alternative)
            is_required = any(name in required_names(part) for part in parts)
            if not is_required and isinstance(owner.setdefault("required", []), list):
                owner["required"].append(name)
                tree.mark_narrowed(owner)
        return True
    return False


def _find_tag_owners(flattener: Flattener, objects: list[_BranchAlternative], name: str) -> list[Schema] | None:
    """Returns for each object the part that lists a property's values, or None if two branches may share a value."""
    owners = []
    branch_of: dict[str, int] = {}
    for index, alternative in objects:
        listings = [(part, values) for part in alternative if (values := _tag_values(flattener, part, name))]
        if not listings:
            return None
        owner, values = min(listings, key=lambda listing: len(listing[1]))
        if any(branch_of.setdefault(value, index) != index for value in values):
            return None
        owners.append(owner)
    return owners


def _tag_values(flattener: Flattener, schema: Schema, name: str) -> set[str]:
    """Returns the identities of the values that a property may have. It is empty if they are not listed."""
    identities: set[str] = set()
    for alternative in flattener.alternatives(mapping_of(schema, "properties").get(name)) or ():
        values = possible_values(alternative)
        if values is None:
            return set()
        identities.update(map(identity_of, values))
    return identities
