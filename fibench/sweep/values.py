"""Parses the values that a user gives for one axis: lists, geometric ranges and dtypes."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from numbers import Integral, Real
from typing import TYPE_CHECKING, TypeAlias

from fibench.catalog.variants import VARIANT_DTYPES
from fibench.errors import FibenchError, require_one_of
from fibench.schema.batch_spec import MAX_VALUE, whole_number

if TYPE_CHECKING:
    import torch

MAX_VALUES = 1000
ValuesLike = str | float | Iterable[float]
DtypesLike: TypeAlias = "str | torch.dtype | Iterable[str | torch.dtype] | None"

_WHOLE = r"[0-9]{1,10}k?"
_NUMBER = r"[0-9]{1,10}(?:\.[0-9]{1,20})?(?:e[+-]?[0-9]{1,2})?"
_RANGE = re.compile(rf"({_WHOLE})\.\.({_WHOLE})(?:x({_NUMBER}))?")


@dataclass(frozen=True)
class Values:
    listed: tuple[float, ...]
    """In rising order, without repeats."""
    is_span: bool = False
    """It is one range with no factor, so a sample may take any value between its ends."""


def parse_values(name: str, given: ValuesLike) -> Values:
    """An axis's values, from numbers or from text such as "1,3,16..4k,10..1000x10"."""
    terms = given.lower().replace(" ", "").split(",") if isinstance(given, str) else []
    if isinstance(given, str):
        numbers: Iterable[object] = (value for term in terms for value in _term(name, term))
    else:
        numbers = given if isinstance(given, Iterable) else [given]
    values = [_checked(name, number) for number in islice(numbers, MAX_VALUES + 1)]
    if not 0 < len(values) <= MAX_VALUES:
        raise FibenchError(f"{name} takes 1 to {MAX_VALUES:,} values")
    is_span = len(terms) == 1 and ".." in terms[0] and "x" not in terms[0]
    return Values(tuple(sorted(set(values))), is_span)


def parse_dtypes(given: DtypesLike) -> list[str]:
    """The names of dtypes, from text such as "float16,float32", or from names and torch dtypes."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = str(given).split(",") if given else ()
    names = list(dict.fromkeys(str(item).strip().lower().removeprefix("torch.") for item in given))
    for name in names:
        require_one_of(name, VARIANT_DTYPES, f"the dtype {name!r} cannot be swept")
    return names


def _term(name: str, term: str) -> Iterable[float]:
    if re.fullmatch(_WHOLE, term):
        return [whole_number(term)]
    if re.fullmatch(_NUMBER, term):
        return [float(term)]
    if not (found := _RANGE.fullmatch(term)):
        raise FibenchError(
            f"{name}: {term[:40]!r} is not a number such as 64 or 4k, "
            "nor a range such as 1..4k or 10..1000x10"
        )
    low, high, factor = whole_number(found[1]), whole_number(found[2]), float(found[3] or 2)
    if not 0 < low <= high or factor < 1.01:
        raise FibenchError(f"{name}: {term} must rise from 1 or more, by a factor of 1.01 or more")
    steps = range(math.ceil(math.log(high / low, factor)))
    return sorted({min(round(low * factor**step), high) for step in steps} | {high})


def _checked(name: str, number: object) -> float:
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= number <= MAX_VALUE:  # type: ignore[operator]
        raise FibenchError(f"{name} takes numbers from 0 to {MAX_VALUE:,}, not {number!r}")
    return int(number) if isinstance(number, Integral) else float(number)
