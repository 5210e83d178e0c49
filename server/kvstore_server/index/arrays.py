"""The kinds of array that only the node has. `kvstore.arrays` names those that both sides use."""

import contextlib
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.signedinteger[Any]]  # rows of the index; 0 stands for a miss
Rows = Slots | slice  # some slots, or a range of them in a scan of the index
Ranks = NDArray[np.floating[Any]]  # given by the eviction policy; the lowest leaves first
Tags = NDArray[np.uint32]  # names of models, salts or writers, hashed; see `kvstore.names`
Locations = NDArray[np.signedinteger[Any]]  # on flash: a drive's number above an offset
RecordNumbers = NDArray[np.signedinteger[Any]]  # places in one drive's index file

OFFSET_BITS = 48  # of a location


def sparse_column(slots: int, dtype: type[np.generic]) -> NDArray[Any]:
    """Zeros, for a column that is not written when a block is added, but here and there later.

    NumPy's own would be on huge pages, and one batch could pause the loop to fault them all in.
    """
    memory = mmap.mmap(-1, slots * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # on a system without huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype)
