"""Houdini's binary and text (.geo) JSON encodings, which share one schema.

A parsed tree has the types of `json.loads`, plus flat NumPy arrays for uniform arrays, which the binary codec reads and
writes as views. Trees are never mutated, so a cache can be saved repeatedly and from any thread.
"""

import itertools
import json
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.guards import LimitError
from vfx_stylize.caches.houdini.container import BufferReader, BytesLike

type Record = dict[str, Any]

MAX_DEPTH = 200
"""Each level of packed geometry adds about five levels."""
BASE_VALUE_LIMIT = 4_000_000
"""The JSON value count allowed for a file of any size. A uniform array counts as one."""
MAX_VALUES_PER_BYTE = 4
"""The value count allowed for each byte on disk, above `BASE_VALUE_LIMIT`."""

LITTLE_ENDIAN_MAGIC = b"\x7fNSJb"
BIG_ENDIAN_MAGIC = b"\x7fbJSN"

_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_MAP, _CLOSE_MAP = b"[]{}"
_NULL, _FALSE, _TRUE, _BOOL = 0x00, 0x30, 0x31, 0x10
_STRING, _TOKEN_REFERENCE, _TOKEN_DEFINE, _TOKEN_UNDEFINE, _UNIFORM_ARRAY = 0x27, 0x26, 0x2B, 0x2D, 0x40
_CONSTANTS_BY_TAG = {_NULL: None, _FALSE: False, _TRUE: True}
_NUMBER_FORMATS = {0x11: "b", 0x12: "h", 0x13: "i", 0x14: "q", 0x18: "e", 0x19: "f", 0x1A: "d", 0x21: "B", 0x22: "H"}
_LENGTH_FORMATS = {0xF2: "H", 0xF4: "I", 0xF8: "Q"}
_TAGS_BY_DTYPE = {np.dtype(f"<{code}"): tag for tag, code in _NUMBER_FORMATS.items()}
_MIN_UNIFORM_LENGTH = 16
"""A shorter list of numbers may be a row of unrelated fields, so it stays an ordinary array."""

_STRING_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[{]}"))


def get_value_limit(file_bytes: int) -> int:
    return max(BASE_VALUE_LIMIT, MAX_VALUES_PER_BYTE * file_bytes)


def make_value_limit_error() -> LimitError:
    return LimitError(f"unpacks to more JSON values than the limit of {MAX_VALUES_PER_BYTE} for each of its bytes")


def make_depth_limit_error() -> LimitError:
    return LimitError(f"nests deeper than the limit of {MAX_DEPTH} levels")


def parse_record(pairs: Any) -> Record:
    """Return a new dict from Houdini's [key, value, key, value, ...] list, or from a dict."""
    return dict(pairs) if isinstance(pairs, dict) else dict(zip(pairs[::2], pairs[1::2], strict=True))


def flatten_record(fields: Mapping[str, Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(fields.items()))


def decode_binary(data: memoryview, max_values: int) -> Any:
    return _BinaryParser(data, max_values).parse_document()


def encode_binary(tree: Any) -> list[BytesLike]:
    """Return the file's bytes in pieces. Strings are written inline, not as tokens, so the pieces are independent."""
    pieces: list[BytesLike] = [LITTLE_ENDIAN_MAGIC]
    _encode_value(tree, pieces)
    return pieces


class _BinaryParser(BufferReader):
    def __init__(self, data: memoryview, max_values: int) -> None:
        super().__init__(data, len(LITTLE_ENDIAN_MAGIC))
        self.remaining_value_count = max_values
        self.byte_order = ">" if data[: len(LITTLE_ENDIAN_MAGIC)] == BIG_ENDIAN_MAGIC else "<"
        self.number_structs = {tag: struct.Struct(self.byte_order + code) for tag, code in _NUMBER_FORMATS.items()}
        self.string_tokens: dict[int, str] = {}

    def parse_document(self) -> Any:
        items: list[Any] = []
        stack: list[tuple[list[Any], int]] = []
        while stack or not items:
            self.count_values(1)
            tag = self.data[self.position]
            self.position += 1
            if number := self.number_structs.get(tag):
                items.append(number.unpack_from(self.data, self.position)[0])
                self.position += number.size
            elif tag in (_OPEN_ARRAY, _OPEN_MAP):
                if len(stack) == MAX_DEPTH:
                    raise make_depth_limit_error()
                stack.append((items, _CLOSE_ARRAY if tag == _OPEN_ARRAY else _CLOSE_MAP))
                items = []
            elif stack and tag == stack[-1][1]:
                closed, items = items if tag == _CLOSE_ARRAY else parse_record(items), stack.pop()[0]
                items.append(closed)
            elif tag == _TOKEN_DEFINE:
                key = self.read_length()
                self.string_tokens[key] = self.read_value(_STRING)
            elif tag == _TOKEN_UNDEFINE:
                self.string_tokens.pop(self.read_length(), None)
            else:
                items.append(self.read_value(tag))
        return items[0]

    def read_value(self, tag: int) -> Any:
        if tag == _TOKEN_REFERENCE:
            return self.string_tokens[self.read_length()]
        if tag == _STRING:
            return str(self.read_bytes(self.read_length()), "utf-8", "surrogateescape")
        if tag == _UNIFORM_ARRAY:
            return self.read_uniform_array(self.read_bytes(1)[0], self.read_length())
        if tag == _BOOL:
            return bool(self.read_bytes(1)[0])
        if tag in _CONSTANTS_BY_TAG:
            return _CONSTANTS_BY_TAG[tag]
        raise ValueError(f"byte {self.position - 1} has the unknown binary JSON tag {tag:#04x}")

    def read_uniform_array(self, tag: int, count: int) -> Any:
        if tag in (_STRING, _TOKEN_REFERENCE):
            self.count_values(count)
            return [self.read_value(tag) for _ in range(count)]
        if tag == _BOOL:
            # Bits grow eightfold when unpacked.
            self.count_values(count // 256)
            words = np.frombuffer(self.read_bytes(4 * -(-count // 32)), f"{self.byte_order}u4").astype("<u4")
            return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(np.bool_)
        number = self.number_structs[tag]
        values = np.frombuffer(self.read_bytes(count * number.size), number.format)
        return values.astype(_NUMBER_FORMATS[tag], copy=False)

    def read_length(self) -> int:
        first = self.read_bytes(1)[0]
        if first < 0xF1:
            return first
        code = self.byte_order + _LENGTH_FORMATS[first]
        return int(struct.unpack(code, self.read_bytes(struct.calcsize(code)))[0])

    def count_values(self, count: int) -> None:
        self.remaining_value_count -= count
        if self.remaining_value_count < 0:
            raise make_value_limit_error()


def _encode_value(value: Any, pieces: list[BytesLike]) -> None:
    if isinstance(value, list) and len(value) >= _MIN_UNIFORM_LENGTH and set(map(type, value)) <= {int, float}:
        value = _narrow_dtype(np.array(value))
    if isinstance(value, np.ndarray):
        pieces += _encode_uniform_array(value)
    elif isinstance(value, list | dict):
        brackets, items = (b"[]", value) if isinstance(value, list) else (b"{}", flatten_record(value))
        pieces.append(brackets[:1])
        for item in items:
            _encode_value(item, pieces)
        pieces.append(brackets[1:])
    else:
        pieces.append(_encode_scalar(value))


def _encode_scalar(value: str | float | None) -> bytes:
    if isinstance(value, str):
        text = value.encode("utf-8", "surrogateescape")
        return bytes([_STRING]) + _encode_length(len(text)) + text
    if value is None or isinstance(value, bool):
        return bytes([{None: _NULL, False: _FALSE, True: _TRUE}[value]])
    if isinstance(value, float):
        return struct.pack("<Bd", 0x1A, value)
    for tag, width in [(0x11, 1), (0x12, 2), (0x13, 4), (0x14, 8)]:
        if -(1 << 8 * width - 1) <= value < 1 << 8 * width - 1:
            return bytes([tag]) + value.to_bytes(width, "little", signed=True)
    raise ValueError("an integer has more than 64 bits")


def _encode_uniform_array(array: NDArray[Any]) -> list[BytesLike]:
    if array.dtype == np.bool_:
        bits = np.packbits(array, bitorder="little").tobytes()
        return [bytes([_UNIFORM_ARRAY, _BOOL]) + _encode_length(array.size), bits + bytes(-len(bits) % 4)]
    payload = np.ascontiguousarray(array).view(np.uint8).data
    return [bytes([_UNIFORM_ARRAY, _TAGS_BY_DTYPE[array.dtype]]) + _encode_length(array.size), payload]


def _narrow_dtype(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` in the narrowest dtype that represents it exactly."""
    for dtype in [np.float32, np.float64] if array.dtype.kind == "f" else [np.int8, np.uint8, np.int16, np.int32]:
        with np.errstate(all="ignore"):
            narrow: NDArray[Any] = array.astype(dtype)
        if np.array_equal(narrow, array, equal_nan=array.dtype.kind == "f"):
            return narrow
    return array.astype(np.int64, casting="safe")


def _encode_length(count: int) -> bytes:
    if count < 0xF1:
        return bytes([count])
    marker = 0xF2 if count < 2**16 else 0xF4 if count < 2**32 else 0xF8
    return struct.pack(f"<B{_LENGTH_FORMATS[marker]}", marker, count)


def decode_text(data: memoryview, max_values: int) -> Any:
    text = str(data, "utf-8-sig", "surrogateescape")
    # A number in text costs far less to parse than a binary token does, and text has no uniform arrays.
    if text.count("[") + text.count("{") + text.count(",") // 8 > max_values:
        raise make_value_limit_error()
    if _measure_depth(data) > MAX_DEPTH:
        raise make_depth_limit_error()
    # Houdini leaves tabs unescaped inside strings.
    return json.loads(text, strict=False)


def encode_text(tree: list[Any]) -> Iterator[bytes]:
    """Yield the file's bytes, with one line for each top-level key and each value."""
    for index, item in enumerate(tree):
        text = json.dumps(item, ensure_ascii=False, separators=(",", ":"), default=np.ndarray.tolist)
        yield (b",\n" if index else b"[\n") + text.encode("utf-8", "surrogateescape")
    yield b"\n]\n"


def _measure_depth(data: memoryview) -> int:
    brackets = np.frombuffer(_STRING_PATTERN.sub(b"", data).translate(_DEPTH_DELTAS, _NON_BRACKET_BYTES), np.int8)
    return int(brackets.cumsum().max(initial=0))
