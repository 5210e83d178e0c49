"""The RAM tier: one arena of shared memory, and the allocator that finds blocks room in it."""

from kvstore_server.ram.allocator import Allocator
from kvstore_server.ram.arena import Arena
from kvstore_server.ram.reservations import Reservation

__all__ = ["Allocator", "Arena", "Reservation"]
