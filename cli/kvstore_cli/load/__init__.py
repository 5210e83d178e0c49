"""The load test behind `kvstore load`. docs/load.md gives the method."""
