"""Which nodes a call goes to. A single node is a cluster of one.

`router` has the client's calls. The target says where the nodes are (`targets`). Each is probed
(`probed`) and brought up to date (`reconcile`) before it is used (`membership`), and those in use
are ranked for each key (`topology`). A call asks which of them hold its keys (`lookup`), and then
moves blocks to or from those that it chose (`reading`, `writing`), on the caller's thread as far as
it can (`jobs`). On a node with `shards`, those take the node's place in such calls.
`attending` has the holders compute on the blocks, and moves none.

Copies that are missing are made up (`copying`) when a read finds that (`read_repair`), and by the
commands that go through whole nodes (`sweep`, `repairing`, `draining`).
"""
