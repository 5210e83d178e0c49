"""Keeps: named sets of blocks that are not evicted until a set time. See docs/warm.md."""
