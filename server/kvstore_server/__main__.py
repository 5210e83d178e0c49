"""Starts `kvstore-server`, on a system that can run it."""

import sys

from kvstore.system import why_no_node


def main() -> None:
    if obstacle := why_no_node():
        print(f"kvstore-server: {obstacle}", file=sys.stderr)
        sys.exit(2)
    from kvstore_server import main as command  # its imports need Linux

    command.main()


if __name__ == "__main__":
    main()
