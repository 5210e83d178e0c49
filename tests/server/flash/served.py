"""A real node on drives that can lose power, and its client, as one object."""

from kvstore_client import Client
from tests.blocks import figures
from tests.server.flash.faulty import FaultyNode


class Served:
    """It has the client's methods. Settings are the node's flags, such as `max_blocks=300`."""

    def __init__(self, lane="auto", **settings):
        self._lane = lane
        self._settings = {"ram": "4MiB", "max_blocks": 200_000} | settings
        self._starts = 0

    def __getattr__(self, name):
        return getattr(self._client, name)

    def start(self, **changes):
        self._settings |= changes
        self._starts += 1
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, values in self._settings.items()
            for value in (values if isinstance(values, list) else [values])
        ]
        self.server = FaultyNode(*flags, seed=self._starts)
        self._client = Client(self.server.address, lane=self._lane)
        return self

    def stop(self):
        assert self.server.stop() == 0
        self.close()

    def restart(self, **changes):
        self.stop()
        self.start(**changes)

    def cut_power(self):
        self.server.cut_power()
        self.close()

    def crash(self, **changes):
        self.cut_power()
        self.start(**changes)

    def close(self):
        with self.server:
            self._client.close()

    def figures(self):
        return figures(self._client)

    def per_drive(self, figure):
        return [drive[figure] for drive in self.figures()["drives"]]

    def get(self, keys, **options):
        """No checksum may have had to step in: that would hide a record that is wrong."""
        found = self._client.get(keys, **options)
        assert self.figures()["corrupt_blocks"] == 0
        return found
