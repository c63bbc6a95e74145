"""Disjoint sets that can refuse a join."""

import math

import numpy as np


class DisjointSets:
    """Sets of rows, each rooted at its first row. A set's size counts the roots that went into it.

    Args:
        parents: For each row, the first row of the set that it starts in.
    """

    def __init__(self, parents: np.ndarray) -> None:
        self._parents: list[int] = parents.tolist()
        self._sizes = [1] * len(parents)
        self.refused_for_size = 0

    def roots(self) -> np.ndarray:
        return np.array([self._root(row) for row in range(len(self._parents))], dtype=np.int64)

    def together(self, first: int, second: int) -> bool:
        return self._root(first) == self._root(second)

    def join(
        self, pairs: np.ndarray, *, limit: float = math.inf, apart: np.ndarray | None = None
    ) -> None:
        """Join (P, 2) pairs in order, but none past `limit`, nor two sets with rows in `apart`."""
        marked = set() if apart is None else {self._root(row) for row in apart.tolist()}
        for pair in pairs.tolist():
            low, high = sorted(map(self._root, pair))
            if low == high or (low in marked and high in marked):
                continue
            if self._sizes[low] + self._sizes[high] > limit:
                self.refused_for_size += 1
                continue
            self._parents[high] = low
            self._sizes[low] += self._sizes[high]
            if high in marked:
                marked.add(low)

    def _root(self, row: int) -> int:
        while (parent := self._parents[row]) != row:
            self._parents[row] = self._parents[parent]
            row = parent
        return row
