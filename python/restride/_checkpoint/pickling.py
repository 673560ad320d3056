"""Pickles by their opcodes, because Python's Pickler names only the classes that it can import."""

import pickle
import struct
from collections.abc import Iterable
from itertools import chain
from typing import Any

from restride._checkpoint.pickles import MAX_DEPTH, Object


def scalar(value: str | int) -> bytes:
    if isinstance(value, str):
        text = value.encode()
        return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + struct.pack("<Bq", 8, value)


def tuple_of(members: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(members) + pickle.TUPLE


def dict_of(keys_and_values: Iterable[bytes]) -> bytes:
    return pickle.EMPTY_DICT + pickle.MARK + b"".join(keys_and_values) + pickle.SETITEMS


def named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def call(function: bytes, *arguments: bytes) -> bytes:
    return function + tuple_of(arguments) + pickle.REDUCE


def whole(body: bytes) -> bytes:
    return pickle.PROTO + b"\2" + body + pickle.STOP


class _CannotCarry(Exception):
    pass


class Repickler:
    """Turns stand-ins back into the pickles that they came from, within a budget of bytes."""

    def __init__(self, most_bytes: int) -> None:
        self._bytes_left = most_bytes

    def dumps(self, value: Any) -> bytes | None:
        """None for a value that holds a tensor or itself, or a class without a name."""
        try:
            return whole(self._code(value, 0))
        except _CannotCarry:
            return None

    def _code(self, value: Any, depth: int) -> bytes:
        self._bytes_left -= 1
        if depth > MAX_DEPTH or self._bytes_left < 0:
            raise _CannotCarry

        def codes(members: Iterable[Any]) -> list[bytes]:
            return [self._code(member, depth + 1) for member in members]

        def marked(members: Iterable[Any], opcode: bytes) -> bytes:
            return pickle.MARK + b"".join(codes(members)) + opcode

        if isinstance(value, Object):
            if value.is_call is None:
                raise _CannotCarry
            code = b"".join(codes([type(value), value.args]))
            code += pickle.REDUCE if value.is_call else pickle.NEWOBJ
            if value.members:
                code += marked(value.members, pickle.APPENDS)
            if value.entries:
                code += marked(chain(*value.entries.items()), pickle.SETITEMS)
            return code if value.state is None else code + codes([value.state])[0] + pickle.BUILD
        if isinstance(value, dict):
            return dict_of(codes(chain(*value.items())))
        if isinstance(value, list):
            return pickle.EMPTY_LIST + marked(value, pickle.APPENDS)
        if isinstance(value, tuple):
            return tuple_of(codes(value))
        if isinstance(value, set | frozenset):
            return call(named("builtins", type(value).__name__), *codes([list(value)]))
        code = self._class(value) if isinstance(value, type) else pickle.dumps(value, 2)[2:-1]
        self._bytes_left -= len(code)
        return code

    def _class(self, stand_in: Any) -> bytes:
        is_named = stand_in.module and stand_in.kind == f"{stand_in.module}.{stand_in.name}"
        if not (is_named and stand_in.kind.isprintable()):
            raise _CannotCarry
        return named(stand_in.module, stand_in.name)
