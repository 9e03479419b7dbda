"""The base class of every spec."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from hetrl.errors import InputError
from hetrl.spec.fields import read_table, read_version
from hetrl.spec.wording import field_path, nearest, show, within


class Spec(BaseModel):
    """Frozen, with no unknown keys. A key with no value counts as left out."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: object) -> dict[str, Any]:
        keys = _keys(cls)
        table = data if isinstance(data, dict) and data.keys() <= keys else read_table(data)
        if table.get("format_version") is not None:  # first, since a newer format explains any other fault
            with within("format_version"):
                read_version(table["format_version"])
        if table is not data:
            _check_known(table, cls)
        table = cls._prepare(table)
        for key in _required(cls):
            if key not in table:
                raise _missing(key, cls)
        return table

    @classmethod
    def _prepare(cls, data: dict[str, Any]) -> dict[str, Any]:
        """The keys to validate, given the keys as written."""
        return {key: value for key, value in data.items() if value is not None}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy without the cached properties, which an update would leave stale."""
        copy = super().model_copy(update=update, deep=deep)
        for cached in copy.__dict__.keys() - _keys(type(self)):
            del copy.__dict__[cached]
        return copy


@cache
def _keys(spec: type[Spec]) -> frozenset[str]:
    return frozenset(spec.model_fields)


@cache
def _required(spec: type[Spec]) -> tuple[str, ...]:
    return tuple(key for key, field in spec.model_fields.items() if field.is_required())


def _check_known(table: dict[str, Any], spec: type[Spec]) -> None:
    known = spec.model_fields
    for key in table:
        if key not in known:
            meant = nearest(key, [each for each in known if each not in table], cutoff=0.6)
            if meant := meant or nearest(key, known, cutoff=0.6):
                problem = f"unknown key; the nearest known one is {show(meant)}"
            else:
                problem = f"unknown key; the keys here: {', '.join(known)}"
            raise InputError(problem, field_path(key))


def _missing(key: str, spec: type[Spec]) -> InputError:
    examples = spec.model_fields[key].examples
    return InputError(
        f"missing; add it, as in `{key}: {json.dumps(examples[0])}`" if examples else "missing; add it", key
    )
