"""Defines ten schemas of different kinds, and a validator that is independent of the server."""

import json

import jsonschema


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


WORD = {"type": "string", "maxLength": 12}
SCHEMAS = {
    "record": record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}, alive={"type": "boolean"}),
    "enum": record(mood={"enum": ["glad", "sad", "größer", "龙", None, 3.5]}, kind={"const": 'a "quoted" word'}),
    "list": {"type": "array", "items": {"type": "number", "exclusiveMinimum": -1, "maximum": 9}, "maxItems": 4},
    "nested": record(route={"type": "array", "items": record(town=WORD), "minItems": 2, "maxItems": 3}),
    "optional": {"type": "object", "properties": {"a": WORD, "b": {"type": ["integer", "null"]}}, "required": ["b"]},
    "union": {"anyOf": [record(cat=WORD), record(dogs={"type": "integer", "multipleOf": 5}), {"type": "null"}]},
    "formats": record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    "pattern": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, note=WORD | {"minLength": 3}),
    "tree": {
        "$defs": {"node": record(leaf=WORD, rest={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
        "$ref": "#/$defs/node",
    },
    "tuple": {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
}


def validate(text, schema):
    validator = jsonschema.Draft202012Validator
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
