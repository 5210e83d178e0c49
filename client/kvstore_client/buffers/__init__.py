"""The caller's memory, on the host or on a GPU, and how blocks move in and out of it."""
