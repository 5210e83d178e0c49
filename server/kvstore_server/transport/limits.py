"""What a client may take of a node's attention. docs/protocol.md states these."""

CONNECTIONS = 4096  # on the framed lanes, and again on gRPC; see Access.share_of
GRPC_CALLS = 4096
UNGREETED_CONNECTIONS = 1024  # past this, the oldest makes way
GREETING_BYTES = 4096
GREETING_S = 5.0
AWAITED_BYTES = 32 << 20  # of a tenant's messages that are announced, but have not yet arrived
