"""Moves the bounds of numbers inwards, to where llguidance enforces them exactly."""

import math

from jaxserve.grammars.schemas.tree import Schema, SchemaTree

_EXACT = 2**53  # llguidance reads a bound as a float, which holds every integer up to this one.
_LARGEST = 9 * 10**18  # It then needs the whole part in an int64.
_SMALLEST = 1e-30  # Its regex nests a group for each decimal place, and nesting is limited.
_NEEDS_OTHER_BOUND = 10**18  # From here on, its regex for an open range overflows.

# A side of a range: its inclusive keyword, its exclusive keyword, and the sign of a step into the range.
_LOWER = ("minimum", "exclusiveMinimum", 1)
_UPPER = ("maximum", "exclusiveMaximum", -1)


def narrow_bounds(tree: SchemaTree) -> None:
    for schema in tree.walk():
        for side, other_side in ((_LOWER, _UPPER), (_UPPER, _LOWER)):
            inclusive, exclusive, sign = side
            bound = _take_bound(schema, inclusive, exclusive, sign)
            if bound is None:
                continue
            # The upper side is mirrored, so that what follows can think of a lower bound.
            lower, is_exclusive = bound
            if lower >= _LARGEST:
                raise tree.error(schema, "a number beyond ±9e18 cannot be generated; widen the range, or use a string")
            lower, is_exclusive = _narrow_lower_bound(lower, is_exclusive, is_integer=schema.get("type") == "integer")
            schema[exclusive if is_exclusive else inclusive] = sign * lower
            if lower >= _NEEDS_OTHER_BOUND:
                schema.setdefault(other_side[0], sign * _LARGEST)


def _take_bound(schema: Schema, inclusive: str, exclusive: str, sign: int) -> tuple[float, bool] | None:
    """Removes one side's bounds. Returns the tighter one, times `sign`, and whether it is exclusive."""
    bounds = []
    if _is_number(schema.get(inclusive)):
        is_exclusive = False
        if isinstance(schema.get(exclusive), bool):  # Draft 4 has a flag beside the bound.
            is_exclusive = schema.pop(exclusive)
        bounds.append((sign * schema.pop(inclusive), is_exclusive))
    if _is_number(schema.get(exclusive)):
        bounds.append((sign * schema.pop(exclusive), True))
    return max(bounds, default=None)


def _narrow_lower_bound(bound: float, is_exclusive: bool, *, is_integer: bool) -> tuple[float, bool]:
    if bound < -_LARGEST:
        return -_LARGEST, False
    if abs(bound) >= _EXACT:
        return int(math.nextafter(bound, math.inf)), False
    if 0 < abs(bound) < _SMALLEST:
        return (_SMALLEST, False) if bound > 0 else (0, False)
    if is_exclusive and bound >= 0 and not is_integer:
        # llguidance allows the bound itself in a range such as (0, 0.5], and digits that a parser rounds to the bound.
        return max(bound + 4 * math.ulp(bound), _SMALLEST), False
    return bound, is_exclusive


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and not math.isnan(value))
