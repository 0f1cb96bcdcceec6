"""Converts dataclasses to JSON and back. The worker uses it too, so it has no dependencies."""

import dataclasses
import functools
import hashlib
import json
import types
import typing
from typing import Any, Literal, TypeVar, Union

T = TypeVar("T")


class DecodeError(ValueError):
    """The data does not have the shape of the type that was asked for."""


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    return value


def decode(kind: type[T], data: Any) -> T:
    """Build a `kind` from JSON data. Unknown keys are ignored, and missing ones take defaults."""
    return typing.cast(T, _decode(kind, data))


def digest(value: Any) -> str:
    """Return a short name for a value's content, which later releases can compute again.

    A dataclass names in `KEY_FIELDS` the fields that are always hashed. Any other field counts
    only where it differs from its default, so adding one changes no key that users have stored.
    """
    text = json.dumps(value, default=_key_fields, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _key_fields(value: Any) -> dict[str, Any]:
    named = getattr(value, "KEY_FIELDS", "").split()
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if field.name in named or getattr(value, field.name) != _default(field)
    }


def _default(field: "dataclasses.Field[Any]") -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


_field_types = functools.cache(typing.get_type_hints)


def _decode(kind: Any, data: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or (origin is Literal and data in arguments):
        return data
    if origin in (Union, types.UnionType):
        return _decode_union(arguments, data)
    if origin is tuple and isinstance(data, list):
        kinds = [arguments[0]] * len(data) if arguments[-1] is ... else arguments
        if len(kinds) == len(data):
            return tuple(map(_decode, kinds, data))
    elif origin is dict and isinstance(data, dict):
        return {key: _decode(arguments[1], item) for key, item in data.items()}
    elif dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _decode_dataclass(kind, data)
    elif kind is float and type(data) is int:
        return float(data)
    elif type(data) is kind:
        return data
    raise DecodeError(f"expected {getattr(kind, '__name__', kind)}, found {data!r:.80}")


def _decode_union(options: tuple[Any, ...], data: Any) -> Any:
    if type(data) in options:
        return data
    errors = []
    for option in options:
        try:
            return _decode(option, data)
        except DecodeError as error:
            errors.append(error)
    raise errors[0]


def _decode_dataclass(kind: Any, data: dict[str, Any]) -> Any:
    hints = _field_types(kind)
    fields = {name: _decode(hints[name], item) for name, item in data.items() if name in hints}
    try:
        return kind(**fields)
    except TypeError as error:
        raise DecodeError(str(error)) from error
