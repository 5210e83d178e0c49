"""Reads a fuzzer's bytes as choices, so that most inputs get past the first checks."""

import io

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from kvstore.keys import LINEAGE
from kvstore.protocol import CACHE_TAG, PACKED_ORIGIN
from tests.server.flash.blocks import named

KEYS = named("fuzz", 8)
SIZES = [1, 100, 512, 32 << 10, 40_000, 100, 100, 100]
_EDGES = [0, 1, 2, 7, 100, 512, 4096, 32 << 10, 40_000, 1 << 20, 256 << 20, 2**31 - 1, -(2**31), -1]
_ITEM_BYTES = {
    "sizes": 4,
    "positions": 4,
    "offsets": 8,
    "checksums": 8,
    "lineage": LINEAGE.itemsize,
    "first_lineage": LINEAGE.itemsize,
    "origins": PACKED_ORIGIN.itemsize,
    "caches": CACHE_TAG.itemsize,
}
_WORDS = ["", "flash", "on", "off", "read-only", "#", "#00000000", "#ffffffff", "\0", "é" * 300]


class Choices:
    """Once the bytes run out, each choice is the first on offer."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def take(self, count):
        return self._data.read(count).ljust(count, b"\0")

    def below(self, limit):
        return int.from_bytes(self.take(1 if limit <= 256 else 3), "little") % limit

    def pick(self, options):
        return options[self.below(len(options))]

    def rarely(self):
        return self.below(16) == 15

    def blob(self):
        return self.take(self.below(64))

    def number(self, bits):
        """Unsigned, and mostly at some edge."""
        value = int.from_bytes(self.take(8), "little") if self.rarely() else self.pick(_EDGES)
        return value % 2**bits

    def message(self, kind, count):
        """A message whose packed arrays mostly have `count` entries."""
        message = kind()
        for field in kind.DESCRIPTOR.fields:
            if field.type == Field.TYPE_MESSAGE:
                continue
            if field.is_repeated:
                values = [self._value(field, count) for _ in range(self.below(3))]
                getattr(message, field.name).extend(values)
            elif not self.rarely():
                setattr(message, field.name, self._value(field, count))
        return message

    def _value(self, field, count):
        match field.cpp_type:
            case Field.CPPTYPE_BOOL:
                return bool(self.below(2))
            case Field.CPPTYPE_DOUBLE | Field.CPPTYPE_FLOAT:
                return self.pick([0.0, 1.0, -1.0, 1e-9, 1e300, float("inf"), float("nan")])
            case Field.CPPTYPE_UINT32 | Field.CPPTYPE_UINT64:
                return self.number(32 if field.cpp_type == Field.CPPTYPE_UINT32 else 64)
        if field.type == Field.TYPE_STRING:
            return self.blob().decode(errors="replace") if self.rarely() else self.pick(_WORDS)
        return self.blob() if self.rarely() else self._packed(field.name, count)

    def _packed(self, name, count):
        count = 1 if name in ("key", "first_lineage") else count
        if name.endswith(("key", "keys")):
            return b"".join(KEYS[self.below(len(KEYS))] for _ in range(count))
        if name in ("sizes", "positions") and not self.rarely():
            return np.array(SIZES[:count] if name == "sizes" else range(count), "<i4").tobytes()
        if name not in _ITEM_BYTES:
            return self.take(count * self.below(2))
        unit = {"offsets": 8, "caches": 2}.get(name, 4)
        numbers = (self.number(8 * unit) for _ in range(count * _ITEM_BYTES[name] // unit))
        return b"".join(number.to_bytes(unit, "little") for number in numbers)

    def spoil(self, raw):
        """Now and then, cuts or changes these bytes."""
        if not self.rarely():
            return raw
        at = self.below(len(raw) + 1)
        return raw[:at] + self.blob() + raw[at + self.pick([0, 1, len(raw)]) :]
