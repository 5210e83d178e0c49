"""What must not be served or kept: deletes, clears, expiry and modes.

`visibility.py` hides such blocks and keeps them from coming back, and `eraser.py` removes them.
"""
