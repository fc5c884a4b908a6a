"""Finds which of JSON's types a schema allows. A format that writes strings with no quotes is read by these."""

from typing import Any

from jaxserve.grammars.schemas.tree import list_of, resolve

Types = frozenset[str]

# Here "number" stands only for numbers that are not written as integers.
ALL_TYPES: Types = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))

_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_MAX_DEPTH = 64  # Of references and unions. Past it, a value may have any type.


def written_type(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def own_types(schema: dict[str, Any]) -> Types:
    """Returns the types that `type`, `enum` and `const` allow. A type that JSON Schema lacks says nothing."""
    types = ALL_TYPES
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    if known := ALL_TYPES.intersection(map(str, names)):
        types = known
        if "number" in known:
            types |= {"integer"}
        if schema.get("nullable") is True:  # OpenAPI's spelling.
            types |= {"null"}
    if isinstance(schema.get("enum"), list):
        types &= set(map(written_type, schema["enum"]))
    if "const" in schema:
        types &= {written_type(schema["const"])}
    return types


class ArgumentTypes:
    """The types of one tool's arguments. It takes any JSON as the schema, since that of a loose tool is unchecked."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._types_by_id: dict[int, Types] = {}
        self._subschemas: dict[str, list[Any]] = {}  # For each argument, from every alternative of the root.
        self._other_subschemas: list[Any] = []  # For the arguments that are not listed.
        self._collect_arguments()

    @property
    def names(self) -> set[str]:
        return set(self._subschemas)

    def of_argument(self, name: str | None) -> Types:
        """Returns the types of an argument, or with None, of those that the schema does not list."""
        subschemas = self._other_subschemas
        if name is not None and name in self._subschemas:
            subschemas = self._subschemas[name]
        types = frozenset().union(*map(self._of_schema, subschemas))
        return types or ALL_TYPES

    def _collect_arguments(self) -> None:
        pending = [self._root]
        seen = set()
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict) or not schema or id(schema) in seen:
                continue
            seen.add(id(schema))
            if isinstance(schema.get("properties"), dict):
                for name, subschema in schema["properties"].items():
                    self._subschemas.setdefault(name, []).append(subschema)
            if isinstance(schema.get("additionalProperties"), dict):
                self._other_subschemas.append(schema["additionalProperties"])
            pending.append(resolve(self._root, schema.get("$ref")))
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += list_of(schema, keyword)

    def _of_schema(self, schema: Any, depth: int = 0) -> Types:
        if not isinstance(schema, dict) or not schema or depth > _MAX_DEPTH:
            return ALL_TYPES
        if id(schema) in self._types_by_id:
            return self._types_by_id[id(schema)]
        self._types_by_id[id(schema)] = ALL_TYPES  # A schema that refers to itself finds this.

        types = own_types(schema)
        for member in [resolve(self._root, schema.get("$ref")), *list_of(schema, "allOf")]:
            types &= self._of_schema(member, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            if members := list_of(schema, keyword):
                types &= frozenset().union(*(self._of_schema(member, depth + 1) for member in members))
        self._types_by_id[id(schema)] = types
        return types
