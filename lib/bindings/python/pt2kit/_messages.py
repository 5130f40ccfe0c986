"""The library's messages name the flags of `pt2`. This file rewrites them to name Python's keywords."""

import json
import re
import shlex

_SWITCHES = (
    "allow-masks|allow-nan|cold|delete|dequantize|dry-run|fail-inconclusive|follow|forward|graph|host|ignore-mismatch|"
    "ignore-unknown|in-place|no-weights|profile|reverse|saturate|snapshot|stats|strict|tensors"
)
_OPTIONS = (
    "against|allow|at|atol|base-version|baseline|batch-size|concurrency|delta|device|dtype|exclude|exec|exec-timeout|"
    "expect|expect-outputs|files|forget|gate|grace|html|if-at|include|inputs|interval|keep|key|like|load-library|map|"
    "match|max-change|max-regression|max-shard-size|meta|min-size|model|new-version|only|output|place|recipe|rename|"
    "rename-regex|repetitions|report|revert|rtol|save-outputs|save-undo|shard|shard-tables|sort|status-file|threads|"
    "tie|to|weights|zeros"
)
_PAIRS = ("rename", "rename_regex", "tie")
_SUGGESTION = "these flags would help (check them first):\n  "

# A value is a word that is not plain English, so "--model takes" has none. --allow and --recipe take plain words too.
_FLAG = re.compile(
    rf"""(?<![^\s(])(?:
        '(?P<command>pt2\ [^']*)'
      | (?P<text>'[^']*'|aws\ configure\ .*)
      | --(?P<switch>{_SWITCHES})(?![-\w])
      | (?:--(?P<name>{_OPTIONS})|-o)(?![-\w])
        (?:\ (?P<value>(?:(?<=--allow\ )|(?<=--recipe\ )|(?![a-z]+[,.:;]?(?:\s|$)))[^\s(]\S*?)(?=[,.:;)]?(?:\s|$)))?
    )""",
    re.VERBOSE,
)
_OPTION_BY_NAME = re.compile(r"^the option ([-a-z]+):")

_keeps_flags = False


def keep_flags() -> None:
    """Leaves messages as they are in this process, since its user typed flags and no Python."""
    global _keeps_flags
    _keeps_flags = True


def _literal(value: str) -> str:
    is_bare = re.fullmatch(r"[A-Z][A-Z/]+|[\d.]+(e[-+]\d+)?", value)  # A placeholder such as FILE, or a number.
    return value if is_bare else json.dumps(value, ensure_ascii=False)


def _pair(value: str) -> str:
    left, _, right = value.rpartition("=")
    return f"{_literal(left)}: {_literal(right)}"


def _keyword(found: re.Match[str]) -> str:
    if found["command"]:
        _, command, *arguments = re.split(r" (?=--)|(?<=^pt2) ", found["command"])
        function, *positional = command.split()
        return f"pt2kit.{function.replace('-', '_')}({', '.join([*positional, *map(with_keywords, arguments)])})"
    if found["text"]:
        return found["text"]
    if found["switch"]:
        return f"{found['switch'].replace('-', '_')}=True"
    name, value = (found["name"] or "output").replace("-", "_"), found["value"]
    if value is None:
        return f"{name}="
    return f"{name}={{{_pair(value)}}}" if name in _PAIRS and "=" in value else f"{name}={_literal(value)}"


def _suggested_keywords(flags: str) -> str:
    """A refusal suggests only options that take pairs, and quotes them for a shell."""
    words = shlex.split(flags)
    pairs: dict[str, list[str]] = {}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        left, _, right = value.rpartition("=")
        pairs.setdefault(flag[2:].replace("-", "_"), []).append(f"{json.dumps(left)}: {json.dumps(right)}")
    return ", ".join(f"{name}={{{', '.join(items)}}}" for name, items in pairs.items())


def with_keywords(message: str) -> str:
    if _keeps_flags:
        return message
    message, _, flags = message.partition(_SUGGESTION)
    message = _OPTION_BY_NAME.sub(
        lambda found: f"the keyword {found[1].replace('-', '_')}:", _FLAG.sub(_keyword, message)
    )
    return message + _SUGGESTION.replace("flags", "keywords") + _suggested_keywords(flags) if flags else message


def for_publisher(message: str) -> str:
    """A `Publisher` has a method where the function `publish` has the keyword `delta`."""
    message = re.sub(r"(?<= )delta=(?=[ .]|$)", "publish_delta()", message)
    return message.replace(" revert=VERSION ", " on=VERSION ")
