"""Walks a JSON schema and follows its references, while remembering where the user wrote each part of it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")  # These apply further schemas to the same value.

_DEFINITION_KEYWORDS = ("$defs", "definitions")
# The values of these map names to schemas.
_MAPPING_KEYWORDS = ("properties", "patternProperties", *_DEFINITION_KEYWORDS)
# The values of these are schemas, or lists of schemas.
_SUBSCHEMA_KEYWORDS = (
    *("items", "prefixItems", "additionalItems"),
    *("additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf"),
)


class SchemaError(Exception):
    """A schema cannot be enforced. The message says where, why and what to do."""

    def __init__(self, pointer: str, problem: str) -> None:
        one_line = " ".join(pointer[:400].splitlines())
        super().__init__(f"cannot be used, at {one_line}: {problem}")


class SchemaTree:
    """A schema that is being rewritten in place.

    Subschemas are known by their identity. So a rewrite may move one, and a reference to it or an error in it still
    leads to the right place.
    """

    def __init__(self, root: Schema) -> None:
        self.root = root
        # The keys are ids. Each entry holds its schema too, so that no other object can get the same id.
        self._pointers: dict[int, tuple[Schema, str]] = {}
        self._targets: dict[int, tuple[Schema, Schema | bool]] = {}
        self._narrowed: dict[int, Schema] = {}
        self._has_unknown_targets = False
        self._index()

    def walk(self, starts: Iterable[Schema] | None = None) -> list[Schema]:
        """Returns once each schema that is in use, from the root or from `starts` on."""
        pending = [self.root] if starts is None else list(starts)
        found: dict[int, Schema] = {}
        while pending:
            schema = pending.pop()
            if id(schema) in found:
                continue
            found[id(schema)] = schema
            if isinstance(target := self.target(schema), dict):
                pending.append(target)
            children = _children(schema, with_definitions=self._has_unknown_targets)
            pending += reversed([child for _, child in children])
        return list(found.values())

    def target(self, schema: Schema) -> Schema | bool | None:
        """Returns what a schema's $ref leads to, or None if it has none that is a JSON pointer from the root."""
        _, target = self._targets.get(id(schema), (schema, None))
        return target

    def share(self, value: Any) -> Any:
        """Returns a new reference to a subschema. Copies of nested subschemas would grow exponentially."""
        if not isinstance(value, dict):
            return value
        reference: Schema = {"$ref": ""}  # `relink` fills it in.
        self._targets[id(reference)] = (reference, value)
        return reference

    def relink(self) -> None:
        """Mends each reference whose target has moved, by giving the target a name in $defs."""
        free_names = (f"shared_{number}" for number in itertools.count())
        names: dict[int, str] = {}
        for schema in self.walk():
            target = self.target(schema)
            if target is None or resolve(self.root, schema["$ref"]) is target:
                continue
            definitions = self.root.setdefault("$defs", {})
            if not isinstance(definitions, dict):
                raise SchemaError("#/$defs", "it must be an object")
            if id(target) not in names:
                names[id(target)] = next(name for name in free_names if name not in definitions)
                definitions[names[id(target)]] = target
            schema["$ref"] = f"#/$defs/{names[id(target)]}"

    def mark_narrowed(self, schema: Schema) -> None:
        """Records that a schema has lost a type, a value or a property that the user's schema allowed."""
        self._narrowed[id(schema)] = schema

    def is_narrowed(self, schema: Schema) -> bool:
        return id(schema) in self._narrowed

    def error(self, schema: Schema, problem: str) -> SchemaError:
        """Returns the error for a problem in one of the user's subschemas."""
        _, pointer = self._pointers.get(id(schema), (schema, "#"))
        return SchemaError(pointer, problem)

    def locate_error(self, has_same_error: Callable[[Schema], bool]) -> Schema:
        """Returns the innermost of the user's subschemas that has the root's error by itself."""
        definitions = {keyword: self.root[keyword] for keyword in _DEFINITION_KEYWORDS if keyword in self.root}
        # Subschemas are first tried without the definitions, so that the error itself is found, not a reference to it.
        contexts: list[Schema] = [{}, definitions] if definitions else [{}]

        def find_failing_child(schema: Schema) -> Schema | None:
            for context in contexts:
                for _, child in _children(schema):
                    if has_same_error(context | child):
                        return child
            return None

        innermost = schema = self.root
        while child := find_failing_child(schema):
            schema = child
            if id(child) in self._pointers:
                innermost = child
        return innermost

    def _index(self) -> None:
        """Records each subschema's pointer and each reference's target."""
        resources = []  # The subschemas with an $id, within which a pointer does not start from the root.
        pending = [(self.root, "#", False)]
        while pending:
            schema, pointer, in_resource = pending.pop()
            if id(schema) in self._pointers:
                continue
            self._pointers[id(schema)] = (schema, pointer)
            if schema is not self.root and not str(schema.get("$id", "#")).startswith("#"):
                resources.append(schema)
                in_resource = True
            if "$ref" in schema:
                target = None if in_resource else resolve(self.root, schema["$ref"])
                if target is None:
                    self._has_unknown_targets = True
                else:
                    self._targets[id(schema)] = (schema, target)
                if isinstance(target, dict):
                    pending.append((target, unquote(schema["$ref"]), False))
            pending += [(child, pointer + path, in_resource) for path, child in _children(schema)]

        if not self._has_unknown_targets:  # Then nothing needs an $id, and it would mislead the references of `share`.
            for schema in resources:
                del schema["$id"]


def mapping_of(schema: Schema, keyword: str) -> dict[str, Any]:
    """Returns a keyword's object. It is empty if the keyword is missing or ill-typed, which llguidance reports."""
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def list_of(schema: Schema, keyword: str) -> list[Any]:
    """Returns a keyword's list. It is empty if the keyword is missing or ill-typed."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def count_of(schema: Schema, keyword: str, default: int) -> int:
    """Returns the value of a keyword such as minItems, or the default if it is missing or ill-typed."""
    value = schema.get(keyword)
    return value if type(value) is int and value >= 0 else default


def required_names(schema: Schema) -> list[str]:
    return [name for name in list_of(schema, "required") if isinstance(name, str)]


def add_constraint(schema: Schema, keyword: str, value: Any) -> None:
    """Adds a keyword to a schema, in an allOf if the schema has that keyword already."""
    if keyword not in schema:
        schema[keyword] = value
    elif isinstance(schema.setdefault("allOf", []), list):
        schema["allOf"].append({keyword: value})


def resolve(root: Schema, reference: Any) -> Schema | bool | None:
    """Returns the schema at a reference such as #/$defs/a, or None if there is none."""
    if not isinstance(reference, str):
        return None
    start, *steps = unquote(reference).split("/")
    if start != "#":
        return None
    value: Any = root
    for step in steps:
        name = step.replace("~1", "/").replace("~0", "~")
        try:
            value = value[int(name)] if isinstance(value, list) and name.isdigit() else value[name]
        except (LookupError, TypeError, ValueError):
            return None
    return value if isinstance(value, dict | bool) else None


def _children(schema: Schema, *, with_definitions: bool = True) -> Iterator[tuple[str, Schema]]:
    """Yields the schemas directly within this one, each with its relative JSON pointer."""
    for keyword, value in schema.items():
        if keyword in _DEFINITION_KEYWORDS and not with_definitions:
            continue
        if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            children = {f"/{keyword}/{_escape_pointer(name)}": child for name, child in value.items()}
        elif keyword in _SUBSCHEMA_KEYWORDS and isinstance(value, list):
            children = {f"/{keyword}/{index}": child for index, child in enumerate(value)}
        elif keyword in _SUBSCHEMA_KEYWORDS:
            children = {f"/{keyword}": value}
        else:
            continue
        for path, child in children.items():
            if isinstance(child, dict):
                yield path, child


def _escape_pointer(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")
