"""What must not be served or kept: clears, expiry, modes and recent deletes."""
