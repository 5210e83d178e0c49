"""Calls to one node.

`queries`, `reads` and `writes` say what each call sends, and what its reply means. They run on a
`RemoteNode`, which lends them a connection from its `Session` and turns any failure into a miss.
A connection belongs to one of the `lanes`.
"""
