"""User-defined metrics: functions that a study names by import path."""

import functools
import inspect
import math
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from pydantic import Field

from ...models.settings import Settings
from ...search_spaces.errors import BadInput, prefix_errors
from ...search_spaces.validation import validate_model
from ..common.user_code import cache_user_code, report_user_errors
from .base import Metric, Need, Target

_OPTIONAL_PARAMETERS: tuple[Need, ...] = ("reference", "mixture", "text")


class _MetricOptions(Settings):
    label: str | None = Field(default=None, min_length=1)  # None: the function's name
    unit: str = ""
    higher_is_better: bool = True
    decimals: int = Field(default=3, ge=0, le=12)
    model: str = ""
    floor: float | None = None  # None: the function is also called for a silent estimate


def metric[FunctionT: Callable[..., Any]](**options: Any) -> Callable[[FunctionT], FunctionT]:
    """Return a decorator that describes a metric function.

    Args:
        **options: Any of `label` (the column heading), `unit`, `higher_is_better`, `decimals`,
            `model` (the name of a learned metric's model) and `floor` (the score of a silent or
            non-finite estimate).
    """

    def attach_options(function: FunctionT) -> FunctionT:
        vars(function)["avsweep_metric"] = options
        return function

    return attach_options


def is_user_metric(name: str) -> bool:
    return ":" in name


def list_metric_modules(metrics: Iterable[str]) -> list[str]:
    """Return the modules that the user-defined ones among `metrics` are imported from."""
    return sorted({name.partition(":")[0] for name in metrics if is_user_metric(name)})


@cache_user_code
def load_user_metric(name: str) -> Metric:
    with prefix_errors(f"the metric {name}"):
        with report_user_errors("cannot import it"):
            function = pkgutil.resolve_name(name)
        needs = _get_required_inputs(function)
        options = validate_model(_MetricOptions, getattr(function, "avsweep_metric", {}))
    summary = (inspect.getdoc(function) or "").partition("\n\n")[0]
    return Metric(
        **options.model_dump(exclude={"label"}),
        name=name,
        label=options.label or name.partition(":")[2],
        definition=f"{' '.join(summary.split())} Computed by {name}.".strip(),
        measure=functools.partial(_UserMeasure, name, function, needs),
        needs=needs,
        is_level_sensitive=True,
    )


def _get_required_inputs(function: Any) -> tuple[Need, ...]:
    """Return the inputs that `function` takes.

    They are passed by name, so they cannot be swapped.
    """
    from annotationlib import Format  # local, since the trainer also runs on Python 3.12

    try:
        # Annotations may refer to names that are imported only for type checking.
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        needs: tuple[Need, ...] = tuple(
            n for n in _OPTIONAL_PARAMETERS if n in signature.parameters
        )
        signature.bind(estimate=None, **dict.fromkeys(needs))
    except (TypeError, ValueError) as error:
        raise BadInput(
            "it must be a function of `estimate`, and of `reference`, `mixture` or `text` if it"
            f" needs them: {error}"
        ) from None
    return needs


class _UserMeasure:
    scorable = True

    def __init__(
        self, name: str, function: Callable[..., Any], needs: tuple[Need, ...], target: Target
    ) -> None:
        self._name, self._function = name, function
        self._inputs = {need: getattr(target, need) for need in needs}

    def __call__(self, estimate: np.ndarray) -> float | None:
        # Copies, since the function may modify them.
        arguments = {
            name: value.astype(np.float32) if isinstance(value, np.ndarray) else value
            for name, value in (self._inputs | {"estimate": estimate}).items()
        }
        result = self._function(**arguments)
        try:
            score = None if result is None else float(result)
        except (TypeError, ValueError):
            raise BadInput(
                f"the metric {self._name} returned {result!r}; expected a number"
            ) from None
        if not estimate.any() and (score is None or not math.isfinite(score)):
            raise BadInput(
                f"the metric {self._name} has no score for a silent estimate, and omitting it "
                "would bias the mean; set one with @metric(floor=...)"
            )
        return score
