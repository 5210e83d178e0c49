"""The flash tier. docs/flash.md has its format and the order that keeps it safe in a crash."""

from kvstore_server.flash.tier import Flash

__all__ = ["Flash"]
