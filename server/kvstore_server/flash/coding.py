"""How a plain drive holds its records and its roster. cipher.py has the encrypted kind."""

import secrets

import numpy as np

from kvstore.arrays import Array
from kvstore_server.flash import format as disk


class Coding:
    encrypts = False
    version = disk.VERSION
    record: np.dtype[np.void] = disk.RECORD  # as the node works with it
    record_bytes = disk.RECORD.itemsize  # as the drive holds it
    roster_overhead_bytes = 0

    def new_id(self) -> bytes:
        return secrets.token_bytes(16)

    def adopt(self, drive_id: bytes) -> bool:
        """Readies the coding for a drive. False if that was written with another key."""
        return True

    def encode_records(self, records: Array) -> bytes:
        """A record with no size is a blank."""
        new = records["size"].nonzero()[0]
        records["check"][new] = disk.record_checks(records.take(new))
        return records.tobytes()

    def decode_records(self, raw: bytes) -> tuple[Array, Array, Array]:
        """Positions, records and whether each is intact, for all that are not blank."""
        records = np.frombuffer(raw, self.record, len(raw) // self.record_bytes)
        # A torn one may have kept only its start.
        used = (records["key"][:, 0] | records["check"] | (records["size"] != 0)).nonzero()[0]
        records = records.take(used)
        return used, records, disk.record_checks(records) == records["check"]

    def encode_roster(self, roster: bytes) -> bytes:
        return roster

    def decode_roster(self, raw: bytes) -> bytes:
        return raw
