"""The checks of `kvstore doctor`. They live here to use the node's own settings and drive code."""
