"""The legal values that a broken rule offers."""

from collections.abc import Iterable
from math import isqrt

from hetrl.spec.wording import either

_MOST_LISTED = 8


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def around(value: int, legal: Iterable[int]) -> str:
    """The legal values next below and next above `value`. `legal` is in order."""
    values = list(legal)
    below, above = [each for each in values if each < value], [each for each in values if each >= value]
    return either(below[-1:] + above[:1])


def listed(value: int, legal: Iterable[int]) -> str:
    """All the legal values if they are few, and else those around `value`."""
    values = list(legal)
    return either(values) if len(values) <= _MOST_LISTED else around(value, values)


def multiples(value: int, step: int) -> list[int]:
    """The positive multiples of `step` that are nearest to `value` on each side."""
    return sorted({value // step * step, -(-value // step) * step} - {0})
