"""Independent random streams from one seed."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    TABLE = 0
    SPLIT = 1
    WEIGHTS = 2
    BATCHES = 3
    LABEL_NOISE = 4
    FAMILIES = 5
    SETTINGS = 6
    DROPOUT = 7
    WITNESS = 8


def random_state(stream: Stream, *seeds: int) -> np.random.RandomState:
    # NumPy freezes RandomState's output for all releases. It makes no such promise for Generator.
    return np.random.RandomState([stream, *seeds])
