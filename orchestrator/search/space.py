"""A search space bound to a recipe's settings."""

import graphlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.errors import BadInput
from ...search_spaces.search import Distribution
from ..stages.config import Configuration, is_free_form_key

MAX_POINTS = 2500  # above `post_hoc_points: 1000` rounded to a grid over several keys


@dataclass(frozen=True)
class Dimension:
    """One searched key, with resolved values. The field names are hashed into the search id."""

    key: str
    choices: list[Any] | None
    low: float = 0
    high: float = 0
    log: bool = False
    step: float | None = None
    integer: bool = False
    when: tuple[tuple[str, list[Any]], ...] = ()

    @property
    def size(self) -> float:
        if self.choices is not None:
            return len(self.choices)
        if self.low == self.high:
            return 1
        return 1 + math.floor((self.high - self.low) / self.step + 1e-9) if self.step else math.inf

    @property
    def boundary_values(self) -> list[Any]:
        """Both bounds, and an integer range's second value, which checks its step."""
        second = [self.low + (self.step or 0)] if self.integer and self.size > 2 else []
        return [*self.list_values(2), *second]

    @property
    def has_numeric_choices(self) -> bool:
        return self.choices is not None and all(map(_is_number, self.choices))

    def is_bound(self, value: Any) -> bool:
        """Return whether `value` is the first or last of a range that has values between them."""
        return self.choices is None and self.size > 2 and value in self.list_values(2)

    def get_nearest_value(self, value: Any) -> Any:
        """Return the value that is closest to `value`, or a default if there is no distance."""
        if self.choices is None:
            if not _is_number(value):
                values = self.list_values(3)
                value = values[len(values) // 2]
            if self.step:
                index = min(max(0, round((value - self.low) / self.step)), self.size - 1)
                return self.round_value(self.low + self.step * index)
            return float(min(max(self.low, value), self.high))
        if self.has_numeric_choices and _is_number(value):
            return min(self.choices, key=lambda choice: abs(choice - value))
        return next((choice for choice in self.choices if choice == value), self.choices[0])

    def round_value(self, value: float) -> Any:
        """Round a sample of the range, to keep best.yaml and the tables readable."""
        if self.integer:
            return round(value)
        rounded = float(f"{value:.{12 if self.step else 4}g}")
        return rounded if self.low <= rounded <= self.high else value

    def list_values(self, count: int) -> list[Any]:
        """Return all choices, or at most `count` evenly spaced values that include both bounds."""
        if self.choices is not None:
            return self.choices
        count = int(min(count, self.size))
        if self.step and (not self.log or count == self.size):
            values = self.low + self.step * np.linspace(0, self.size - 1, count).round()
        else:
            values = (np.geomspace if self.log else np.linspace)(self.low, self.high, count)
        rounded = (round(value) if self.integer else float(f"{value:.12g}") for value in values)
        return list(dict.fromkeys(rounded))


class SearchSpace:
    def __init__(self, base: Configuration, dimensions: list[Dimension]) -> None:
        self.base = base
        self.dimensions = dimensions  # each follows the keys in its `when`

    @classmethod
    def from_distributions(
        cls, base: Configuration, distributions: Mapping[str, Distribution]
    ) -> SearchSpace:
        dependencies = {
            key: d.when.keys() & distributions.keys() for key, d in distributions.items()
        }
        try:
            order = list(graphlib.TopologicalSorter(dependencies).static_order())
        except graphlib.CycleError as error:
            raise BadInput(
                f"the `when` conditions form a cycle: {' > '.join(error.args[1])}"
            ) from None
        return cls(base, [_build_dimension(base, key, distributions[key]) for key in order])

    @property
    def keys(self) -> list[str]:
        return [dimension.key for dimension in self.dimensions]

    @property
    def size(self) -> float:
        """The number of points; an upper bound if there are conditions."""
        return math.prod(dimension.size for dimension in self.dimensions)

    @cached_property
    def study_values(self) -> FlatConfig:
        """The value of each key that is nearest to the study's own."""
        return {d.key: d.get_nearest_value(self.base.values.get(d.key)) for d in self.dimensions}

    @cached_property
    def study_point(self) -> FlatConfig:
        """`study_values` without the keys whose conditions are false."""
        return self.build_point(lambda dimension: self.study_values[dimension.key])

    @property
    def contains_study_values(self) -> bool:
        return all(self.base.values.get(key) == value for key, value in self.study_point.items())

    def build_point(self, get_value: Callable[[Dimension], Any]) -> FlatConfig:
        return next(self.iter_points(lambda dimension: [get_value(dimension)]))

    def filter_keys(
        self, predicate: Callable[[str], bool], base: Configuration | None = None
    ) -> SearchSpace:
        return SearchSpace(base or self.base, [d for d in self.dimensions if predicate(d.key)])

    def iter_points(self, get_values: Callable[[Dimension], list[Any]]) -> Iterator[FlatConfig]:
        """Yield each combination of `get_values`. A key whose condition is false is omitted."""

        def extend_point(point: FlatConfig, remaining: list[Dimension]) -> Iterator[FlatConfig]:
            if not remaining:
                yield point
                return
            dimension, *rest = remaining
            if all(
                point.get(key, self.base.values.get(key)) in allowed
                for key, allowed in dimension.when
            ):
                for value in get_values(dimension):
                    yield from extend_point(point | {dimension.key: value}, rest)
            else:
                yield from extend_point(point, rest)

        return extend_point({}, self.dimensions)

    def build_grid(self, count: int) -> list[FlatConfig]:
        """Return about `count` evenly spaced points."""
        per_key = max(2, round(count ** (1 / max(1, len(self.dimensions)))))
        points = self.iter_points(lambda dimension: dimension.list_values(per_key))
        if len(grid := list(itertools.islice(points, MAX_POINTS + 1))) > MAX_POINTS:
            raise BadInput(
                f"{', '.join(self.keys)} give over {MAX_POINTS:,} post-hoc points, each of which "
                "is scored on every validation clip; use fewer choices"
            )
        return grid

    def list_boundary_configs(self) -> list[FlatConfig]:
        """Return one configuration for each boundary value of each key.

        They validate the space, and show which stages a key affects.
        """
        return [
            {key: allowed[0] for key, allowed in dimension.when if key in self.keys}
            | {dimension.key: value}
            for dimension in self.dimensions
            for value in dimension.boundary_values
        ]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _build_dimension(base: Configuration, key: str, distribution: Distribution) -> Dimension:
    def resolve_value(key: str, value: Any, context: FlatConfig) -> Any:
        return base.apply_overrides(context | {key: value}).select_values([key])[key]

    when = tuple(
        (
            other,
            [
                resolve_value(other, value, {})
                for value in (allowed if isinstance(allowed, list) else [allowed])
            ],
        )
        for other, allowed in distribution.when.items()
    )
    if not all(allowed for _, allowed in when):
        raise BadInput(f"{key}: `when` lists no value")
    if not base.is_post_hoc(key) and any(base.is_post_hoc(other) for other, _ in when):
        raise BadInput(
            f"{key}: `when` refers to a post-hoc setting; a training setting can depend only on "
            "other training settings"
        )
    context = {other: allowed[0] for other, allowed in when}
    if distribution.choices is not None:
        choices = [resolve_value(key, value, context) for value in distribution.choices]
        distinct = [value for i, value in enumerate(choices) if value not in choices[:i]]
        return Dimension(key, distinct, when=when)

    low, high = (
        resolve_value(key, bound, context) for bound in (distribution.low, distribution.high)
    )
    # A mapping of floats, such as `loss.terms`, converts an integer. An untyped one does not.
    if (
        is_free_form_key(base.recipe_name, key)
        and isinstance(low, float)
        and low.is_integer()
        and type(resolve_value(key, int(low), context)) is int
    ):
        low, high = _cast_bounds(key, base.values.get(key), low, high)
    if not _is_number(low):
        raise BadInput(f"{key} is not a number; expected a list of choices")
    integer, step = isinstance(low, int), distribution.step
    if integer and step and not step.is_integer():
        raise BadInput(f"{key} is an integer, so its step must be an integer, got {step}")
    step = int(step or 1) if integer else step
    return Dimension(key, None, low, high, distribution.log, step, integer, when)


def _cast_bounds(key: str, value: Any, low: float, high: float) -> tuple[float, float]:
    """Return the bounds of an untyped setting, as integers if they and its `value` are whole."""
    if not (low.is_integer() and high.is_integer()) or isinstance(value, float):
        return low, high
    if type(value) is not int:
        raise BadInput(
            f"{key}: the range does not show whether it is an integer; also set it in the study, "
            f"to {low:.0f} for an integer or {low:.1f} for a float"
        )
    return int(low), int(high)
