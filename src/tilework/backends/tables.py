"""The grids and integer arguments of a recording, in one array that a driver reads in place."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from tilework.backends.device import Launch
from tilework.core.capabilities import MAX_GRID_GROUPS
from tilework.core.types import Array


class Table:
    """`words` holds the `integers`, which are the `rows` end to end, and then the `grids`."""

    def __init__(self, launches: Sequence[Launch], unit: int) -> None:
        """Each launch's row of arguments is padded to a multiple of `unit` words."""
        lengths = (-(-len(launch.arguments) // unit) * unit for launch in launches)
        self.starts = [0, *accumulate(lengths)]
        self.words = np.zeros(self.starts[-1] + 3 * len(launches), np.int32)
        self.integers = self.words[: self.starts[-1]]
        self.rows = [self.integers[start:end] for start, end in pairwise(self.starts)]
        #: The columns, rows and depth of each.
        self.grids = self.words[self.starts[-1] :].reshape(-1, 3)
        self.grids[:] = 1
        pairs = zip(self.starts, launches, strict=False)
        places = [start + i for start, launch in pairs for i in range(len(launch.arguments))]
        self._places = np.array(places, np.intp)
        self.fill(
            np.array([launch.groups for launch in launches], np.int32),
            np.array([x for launch in launches for x in launch.arguments], np.int32),
        )

    def fill(self, groups: Array, arguments: Array) -> None:
        """Folds the grids as `fold_grid` does."""
        self.integers[self._places] = arguments
        groups = np.maximum(groups, 1)
        rows = -(-groups // MAX_GRID_GROUPS)
        self.grids[:, 0], self.grids[:, 1] = -(-groups // rows), rows
