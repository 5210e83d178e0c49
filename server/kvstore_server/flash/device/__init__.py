"""One drive: its files, its free space and its I/O. Nothing here knows of the index."""
