"""A node's part in its cluster. Nodes never talk to each other: clients carry everything.

An erasure that a member misses is left with the others as a *hint* (`hints`). Whichever client next
sees that member brings it the hints, before it reads from it.

A member that restarts cannot know what it has missed, so it hides the blocks on its drives until a
client names *witnesses*: other members whose hints for it have been applied. `ledger` decides when
those are enough, and keeps the hints and the list of members on the drives. `participant` has the
calls, `holdings` carries them out on the blocks, and `sample` lets clients count the copies that
blocks have.
"""
