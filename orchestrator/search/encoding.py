"""Maps the points of a search space to and from the unit cube."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...search_spaces.dotted_keys import FlatConfig
from .space import Dimension, SearchSpace


class UnitAxis:
    """One dimension on [0, 1]. Numeric choices are in ascending order, and evenly spaced."""

    def __init__(self, dimension: Dimension) -> None:
        self.dimension, self._choices, self._range = dimension, dimension.choices, dimension
        self.is_categorical = self._choices is not None and not dimension.has_numeric_choices
        if self._choices is not None:
            self._choices = self._choices if self.is_categorical else sorted(self._choices)
            self._range = Dimension("", None, 0, len(self._choices) - 1, step=1, integer=True)
        self._transform = np.log if self._range.log else np.asarray
        self._low, high = self._transform([self._range.low, self._range.list_values(2)[-1]])
        self._width = high - self._low or 1

    def encode_values(self, values: Sequence[Any]) -> np.ndarray:
        numbers = [*map(self._choices.index, values)] if self._choices else values
        return (self._transform(numbers) - self._low) / self._width

    def snap_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the nearest coordinates that are values of the dimension."""
        return (self._transform(self._decode_numbers(coordinates)) - self._low) / self._width

    def decode_value(self, coordinate: float) -> Any:
        value = self._range.round_value(float(self._decode_numbers(np.array(coordinate))))
        return self._choices[value] if self._choices else value

    def _decode_numbers(self, coordinates: np.ndarray) -> np.ndarray:
        numbers = self._low + self._width * coordinates.clip(0, 1)
        numbers = np.exp(numbers) if self._range.log else numbers
        low, step = self._range.low, self._range.step
        numbers = low + step * np.round((numbers - low) / step) if step else numbers
        return numbers.clip(low, self._range.high)


class UnitEncoding:
    """Encodes points as rows. A key whose condition is false has its value in `defaults`."""

    def __init__(self, space: SearchSpace, defaults: FlatConfig) -> None:
        self._space, self._defaults = space, defaults
        self._axes = {dimension.key: UnitAxis(dimension) for dimension in space.dimensions}
        self._has_conditions = any(dimension.when for dimension in space.dimensions)
        self.is_categorical = np.array([axis.is_categorical for axis in self._axes.values()])

    def encode_points(self, points: Sequence[FlatConfig]) -> np.ndarray:
        return np.column_stack(
            [
                axis.encode_values([point.get(key, self._defaults[key]) for point in points])
                for key, axis in self._axes.items()
            ]
        )

    def decode_row(self, row: np.ndarray) -> FlatConfig:
        coordinates = dict(zip(self._axes, row, strict=True))
        return self._space.build_point(lambda d: self._axes[d.key].decode_value(coordinates[d.key]))

    def snap_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows of the points that `rows` decode to."""
        if self._has_conditions:
            return self.encode_points([*map(self.decode_row, rows)])
        columns = zip(self._axes.values(), rows.T, strict=True)
        return np.column_stack([axis.snap_coordinates(column) for axis, column in columns])

    def sample_rows(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Return uniform rows, in which all choices of a key are equally likely."""
        rows = generator.random((count, len(self._axes)))
        for column, axis in zip(rows.T, self._axes.values(), strict=True):
            if choices := axis.dimension.choices:
                column[:] = np.floor(column * len(choices)) / max(1, len(choices) - 1)
        return rows

    def compute_distances(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        """Return pairwise Euclidean distances. Any two categories are at distance 1."""
        squares = np.zeros((len(rows), len(other_rows)))
        for column, is_categorical in enumerate(self.is_categorical):
            differences = np.abs(rows[:, column, None] - other_rows[:, column])
            squares += differences > 1e-9 if is_categorical else differences**2
        return np.sqrt(squares)
