"""A node of several processes: a *supervisor*, and *shards* that each have some drives and RAM.

    client ---- gRPC, and calls on the whole node ----> supervisor -- channel --> shard 0
       '------- gets, puts and lookups, on connections that it hands over ------> shard 1 ...

`layout` divides the node by the rules in `sizing`, and `settling` lets drives change shards. The
`supervisor` keeps each `process` running, and calls the `shard` in it over a `channel`. To the
lanes, a tenant's Stores in all shards (`stores`) are one `relay`, which sends each call on and
`merges` the replies. Its longer calls are in `lookups`, `gets`, `puts`, `keeps`, `attention`,
`figures` and `tracing`. Blocks pass through it, in `buffers`, only for clients that do not go to
the shards.
"""
