"""A shard's process. Its supervisor starts it, with the descriptor of their channel."""

import signal
import sys

if __name__ == "__main__":
    # A terminal or a service manager signals the whole group. The supervisor stops its shards.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    from kvstore_server.sharding.shard import main

    main(channel_fd=int(sys.argv[1]), number=int(sys.argv[2]), log_level=sys.argv[3])
