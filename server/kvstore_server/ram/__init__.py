"""The RAM tier: one arena of shared memory, and the allocator that finds blocks room in it."""

from kvstore_server.ram.allocator import Allocator, Reservation
from kvstore_server.ram.arena import Arena

__all__ = ["Allocator", "Arena", "Reservation"]
