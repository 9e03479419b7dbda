"""The caches that outlive a search, since they belong to a function and not to an evaluator."""

from collections.abc import Callable
from functools import lru_cache
from typing import ParamSpec, TypeVar, cast

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_CLEARERS: list[Callable[[], None]] = []


def cached(most: int) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """As `lru_cache`, until `clear_caches`."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        cached = lru_cache(most)(function)
        _CLEARERS.append(cached.cache_clear)
        return cast(Callable[_Arguments, _Result], cached)

    return decorate


def clear_caches() -> None:
    """For a process that plans again and again: full, they hold 100 MiB of no use to the next workload."""
    for clear in _CLEARERS:
        clear()
