"""Starts `kvstore-server`, on a system that can run it."""

import os
import sys


def main() -> None:
    # Attention has threads of its own, and those of NumPy's BLAS would spin on every core. BLAS
    # reads this when NumPy is first imported. Shards inherit it.
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")
    from kvstore.system import why_no_node

    if obstacle := why_no_node():
        print(f"kvstore-server: {obstacle}", file=sys.stderr)
        sys.exit(2)
    from kvstore_server import main as command  # its imports need Linux

    command.main()


if __name__ == "__main__":
    main()
