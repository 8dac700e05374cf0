"""Resolves the points of `search.start` in a search space."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.errors import BadInput, prefix_errors
from .space import SearchSpace


def resolve_start_points(
    space: SearchSpace, start: Sequence[FlatConfig], allows_params: Callable[[FlatConfig], bool]
) -> list[FlatConfig]:
    """Return the points of `start`, or raise BadInput for one that cannot be trained."""
    points = []
    for number, values in enumerate(start, start=1):
        with prefix_errors(f"point {number} of start"):
            points.append(_complete_point(space, values))
            if not allows_params(points[-1]):
                raise BadInput("its settings are invalid or exceed search.constraints")
    return points


def select_arm_start_points(
    space: SearchSpace, start: Sequence[FlatConfig], fixed: FlatConfig
) -> list[FlatConfig]:
    """Return the points of `start` that apply to a retuned arm, without its `fixed` keys."""
    points = []
    for values in start:
        with suppress(BadInput):
            points.append(_complete_point(space, {k: values[k] for k in values if k not in fixed}))
    return points


def _complete_point(space: SearchSpace, values: FlatConfig) -> FlatConfig:
    """Return the point with `values`, and with the study's values for the other keys."""
    if unknown := next((key for key in values if key not in space.keys), None):
        raise BadInput(f"{unknown} is not among the sampled keys: {', '.join(space.keys)}")
    values = space.base.apply_overrides(values).select_values(values)
    complete = space.study_values | values
    point = space.build_point(lambda d: d.get_nearest_value(complete[d.key]))
    for key, value in values.items():
        if key not in point:
            raise BadInput(f"{key} is not sampled at this point, since its `when` is false")
        if point[key] != value:
            raise BadInput(f"{key}={value} is outside search.space")
    return point
