"""Turns option values, as configs deliver them, into plain checked Python values."""

import contextlib
import difflib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

Parser = Callable[[str, Any], Any]
_LONGEST_TEXT = 10_000
_END_OF_A_MESSAGE = 600


@contextlib.contextmanager
def brief_errors() -> Iterator[None]:
    """Cuts the middle out of a message that quotes a very long value. Its ends have the cause and remedy."""
    try:
        yield
    except (ValueError, TypeError, AttributeError) as error:
        if (cut := len(text := str(error)) - 2 * _END_OF_A_MESSAGE) > _END_OF_A_MESSAGE:
            error.args = (f"{text[:_END_OF_A_MESSAGE]}[{cut:,} more characters]{text[-_END_OF_A_MESSAGE:]}",)
        raise


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest valid choice, then all of them."""
    valid = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Choose from: {', '.join(valid)}."


def parse_number(name: str, value: Any) -> float:
    """A float from a number, a one-element tensor or text such as "1e-4". Never NaN."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"{name} must be one number, such as 1e-4, not {value!r}.")
    return number


def parse_numbers(name: str, value: Any, count: int) -> tuple[float, ...]:
    """Floats from any sequence, or from text such as "0.9,0.99" and "(0.9, 0.99)"."""
    if isinstance(value, str):
        items = value.strip().strip("()[]").replace(",", " ").split()
    else:
        try:
            items = list(value)
        except TypeError:
            items = []
    if len(items) != count or isinstance(value, set | frozenset | dict):
        raise ValueError(f"{name} must be a sequence of {count} numbers, not {value!r}.")
    return tuple(parse_number(name, item) for item in items)


def parse_flag(name: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if text in ("true", "1", "yes", "on"):
        return True
    if text in ("false", "0", "no", "off"):
        return False
    raise ValueError(f"{name} must be true or false, not {value!r}.")


def parse_text(name: str, value: Any) -> str:
    """A list of words is those words with spaces between them."""
    words = [value] if isinstance(value, str) else value
    if not (isinstance(words, list | tuple) and all(isinstance(each, str) for each in words)):
        raise ValueError(f"{name} must be text, not {value!r}.")
    if len(text := " ".join(words)) > _LONGEST_TEXT:
        raise ValueError(f"{name} has {len(text):,} characters. The limit is {_LONGEST_TEXT:,}.")
    return text


@dataclass(frozen=True)
class Range:
    """Parses a number in an interval; `ends` says which ends belong to it, as in "[)"."""

    low: float
    high: float = math.inf
    ends: str = "[)"

    def __call__(self, name: str, value: Any) -> float:
        number = parse_number(name, value)
        above = number >= self.low if self.ends[0] == "[" else number > self.low
        below = number <= self.high if self.ends[1] == "]" else number < self.high
        if not (above and below):
            interval = f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"
            raise ValueError(f"{name} must lie in {interval}, not {value!r}.")
        return number


NON_NEGATIVE = Range(0)
POSITIVE = Range(0, ends="()")
DECAY_RATE = Range(0, 1)
FRACTION = Range(0, 1, "[]")
FINITE = Range(-math.inf, ends="()")


def several(count: int, each: Parser) -> Parser:
    return lambda name, value: tuple(each(name, item) for item in parse_numbers(name, value, count))


def whole(within: int | Range) -> Parser:
    """Takes an interval, or the smallest value."""

    def parse(name: str, value: Any) -> int:
        number = (within if isinstance(within, Range) else Range(within))(name, value)
        if not number.is_integer():
            raise ValueError(f"{name} must be a whole number, not {value!r}.")
        return int(number)

    return parse


def optional(parser: Parser) -> Parser:
    def parse(name: str, value: Any) -> Any:
        absent = value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))
        return None if absent else parser(name, value)

    return parse


def one_of(*choices: str) -> Parser:
    def parse(name: str, value: Any) -> str:
        text = str(value).strip().lower()
        if text not in choices:
            raise ValueError(f"Unknown {name} {value!r}. {suggest(text, choices)}")
        return text

    return parse
