"""A shard's process. Its supervisor starts it, with the descriptor of their channel."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    # A terminal or a service manager signals the whole group. The supervisor stops its shards.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    # The end of its channel tells it that its supervisor has gone, but not if it is stuck.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    from kvstore_server.sharding.shard import main

    main(channel_fd=int(sys.argv[1]), number=int(sys.argv[2]), log_level=sys.argv[3])
