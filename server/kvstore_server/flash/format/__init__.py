"""The bytes on a drive, and the keys that encrypt them."""
