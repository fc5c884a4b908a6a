"""Replaces each `format` with a pattern, or drops it as an annotation.

llguidance knows ten formats, and allows values that common parsers refuse, such as 29 February 2023, second 60 and port
99999. So every pattern is written here, and allows only what both the format's standard and pydantic accept.
"""

from jaxserve.grammars.schemas.tree import SchemaTree, add_constraint


def _either(*alternatives: str) -> str:
    return f"(?:{'|'.join(alternatives)})"


_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"  # From 04 to 96.
_LEAP_YEAR = _either(f"[0-9]{{2}}{_MULTIPLE_OF_4}", f"{_MULTIPLE_OF_4}00")
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MONTH_AND_DAY = _either(
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])", "(?:0[13-9]|1[0-2])-(?:29|30)", "(?:0[13578]|1[02])-31"
)
_DATE = _either(f"{_YEAR}-{_MONTH_AND_DAY}", f"{_LEAP_YEAR}-02-29")
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:[zZ]|[+-]{_HOUR_AND_MINUTE})"

# Longer numbers would overflow a timedelta, or the 32 bits in which pydantic adds up the seconds.
_SECONDS = "[0-9]{1,9}S"
_MINUTES = f"[0-9]{{1,7}}M(?:{_SECONDS})?"
_HOURS = f"[0-9]{{1,5}}H(?:{_MINUTES})?"
_CLOCK_DURATION = "T" + _either(_HOURS, _MINUTES, _SECONDS)
_DAYS = "[0-9]{1,8}D"
_MONTHS = f"[0-9]{{1,6}}M(?:{_DAYS})?"
_YEARS = f"[0-9]{{1,6}}Y(?:{_MONTHS})?"
_DURATION = "P" + _either(f"{_either(_YEARS, _MONTHS, _DAYS)}(?:{_CLOCK_DURATION})?", _CLOCK_DURATION, "[0-9]{1,7}W")

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_IPV4_INTERFACE = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(fewest: int, most: int) -> str:
    """Returns a pattern for some groups of an IPv6 address, with colons between them."""
    if most == 0:
        return ""
    some = f"{_GROUP}(?::{_GROUP}){{{max(fewest - 1, 0)},{most - 1}}}"
    return some if fewest else f"(?:{some})?"


def _ipv4_network(prefix_length: int) -> str:
    """Returns a pattern for the networks with a prefix of this length. Their other bits are zero."""
    octets = []
    for index in range(4):
        host_bits = min(max(8 * (index + 1) - prefix_length, 0), 8)
        octets.append(_either(*map(str, range(0, 256, 2**host_bits))) if host_bits else _OCTET)
    return r"\.".join(octets) + f"/{prefix_length}"


def _ipv6_network(num_groups: int) -> str:
    """Returns a pattern for the networks that have up to so many groups before `::`, all within the prefix."""
    prefix_lengths = range(16 * num_groups, 16 * (num_groups + 1))
    return f"{_groups(0, num_groups)}::/{_either(*map(str, prefix_lengths))}"


_IPV6 = _either(_groups(8, 8), *(f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8)))
_IPV6_INTERFACE = f"{_IPV6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_IPV4_NETWORK = _either(*map(_ipv4_network, range(33)))
_IPV6_NETWORK = _either(*map(_ipv6_network, range(8)), f"{_IPV6}/128")

_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
# A URL parser reads a label that starts with xn-- as Punycode, and a last label that is a number as an IPv4 address.
_LABEL_REST = "[a-zA-Z0-9]*(?:-[a-zA-Z0-9]+)*"
_SUBDOMAIN = rf"[a-zA-Z0-9]{_LABEL_REST}\."
_TOP_DOMAIN = f"[a-zA-Z]{_LABEL_REST}"
_EMAIL_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_EMAIL_WORD}(?:\.{_EMAIL_WORD})*@(?:{_SUBDOMAIN})+{_TOP_DOMAIN}"

_URI_CHARACTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:-]|%{_HEX}{{2}})"
_SEGMENT = f"(?:{_URI_CHARACTER}|@)"
_PATH = f"(?:/{_SEGMENT}*)*"
_QUERY_AND_FRAGMENT = rf"(?:\?(?:{_SEGMENT}|[/?])*)?(?:#(?:{_SEGMENT}|[/?])*)?"
_PORT = "(?:[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_HOST = _either(f"(?:{_SUBDOMAIN})*{_TOP_DOMAIN}", _IPV4, rf"\[{_IPV6}\]")
_AUTHORITY = f"(?:{_URI_CHARACTER}+@)?{_HOST}(?::{_PORT})?"
_SCHEME_REST = "[a-z0-9+.-]*"
# The schemes http, https, ws, wss and ftp need a host, and the scheme file has no port or user.
_OTHER_SCHEME = _either("[a-egi-vx-z]", "h[a-su-z0-9]", "w[a-rt-z0-9]", "f[a-hj-su-z0-9]")
_URI_WITHOUT_QUERY = _either(
    f"(?:https?|wss?|ftp|{_OTHER_SCHEME}{_SCHEME_REST})://{_AUTHORITY}{_PATH}",
    f"{_OTHER_SCHEME}{_SCHEME_REST}:(?:///|/)?{_SEGMENT}+{_PATH}",
    f"file:///{_SEGMENT}*{_PATH}",
)
_URI = _URI_WITHOUT_QUERY + _QUERY_AND_FRAGMENT


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _regex(depth: int) -> str:
    """Returns a pattern for regexes in the syntax that all dialects share, with groups nested up to `depth` deep."""
    escape = r"\\[dDsSwWnrt\\.+*?()|\[\]{}^$/-]"
    class_member = _either(r"[^\\\[\]^&~|-]", "a-[f-z]", "A-[F-Z]", "[01]-[1-9]", escape)
    atoms = [r"[^\\\[\](){}|*+?^$]", escape, rf"\[\^?{class_member}+-?\]"]
    if depth:
        atoms.append(rf"\((?:\?:)?{_regex(depth - 1)}\)")
    ranges = [f"{low},[{low}-9]" for low in range(10)]
    count = _either("[0-9]{1,3},?", "[0-9],[1-9][0-9]{1,2}", *ranges)
    quantifier = rf"(?:[*+?]|\{{{count}\}})\??"
    return rf"(?:{_either(*atoms)}(?:{quantifier})?|[|^$]|\\b)*"


def _json(depth: int) -> str:
    """Returns a pattern for JSON texts whose lists and objects are nested up to `depth` deep."""
    string = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt])*"'
    values = [string, r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?", "true", "false", "null"]
    if depth:
        item = _json(depth - 1)
        member = f"{string}: ?{item}"
        values.append(rf"\[(?:{item}(?:, ?{item})*)?\]")
        values.append(rf"\{{(?:{member}(?:, ?{member})*)?\}}")
    return _either(*values)


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": _either(_IPV4, _IPV6),
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": _either(_IPV4_INTERFACE, _IPV6_INTERFACE),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": _either(_IPV4_NETWORK, _IPV6_NETWORK),
    **dict.fromkeys(["hostname", "idn-hostname"], _HOSTNAME),
    **dict.fromkeys(["email", "idn-email"], _EMAIL),
    "name-email": _either(_EMAIL, f"[a-zA-Z]+(?: [a-zA-Z]+)* <{_EMAIL}>"),
    **dict.fromkeys(["uri", "iri", "url", "multi-host-uri"], _URI),
    "json-pointer": "(?:/(?:[^/~]|~[01])*)*",
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    "regex": _regex(depth=2),
    "json-string": _json(depth=3),
}


def replace_formats(tree: SchemaTree) -> None:
    for schema in tree.walk():
        name = schema.pop("format") if isinstance(schema.get("format"), str) else None
        if schema.get("contentMediaType") == "application/json" and "contentEncoding" not in schema:
            name = name or "json-string"
        if name in _PATTERNS:
            add_constraint(schema, "pattern", f"^{_PATTERNS[name]}$")
