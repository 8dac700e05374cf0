"""The rows of a table, and the validation of its columns and cited figures."""

from dataclasses import dataclass
from typing import NamedTuple

from ...search_spaces.ablations import EXTRA_COLUMNS, MIXTURE, Ablation, CitedRow, EstimatesArm
from ...search_spaces.errors import BadInput, prefix_errors
from ...search_spaces.paths import TEST_SETS
from ...search_spaces.validation import format_unknown_name
from ..search.state import SearchState
from ..stages.builder import StageBuilder
from ..stages.config import Configuration
from ..storage.hashing import hash_json
from .variant import Replicate, Variant


class TrainedRow(NamedTuple):
    name: str
    variant: Variant
    config: Configuration  # with the selected post-hoc settings
    search: SearchState | None  # the search that ran for this row itself
    has_own_recipe: bool = False


class UntrainedRow(NamedTuple):
    """An arm of estimates, or with `arm=None` the unprocessed mixture."""

    name: str
    arm: EstimatesArm | None
    replicate: Replicate  # with evaluations only

    @property
    def run_key(self) -> str:
        return hash_json([stage.id for stage in self.replicate.stages])


@dataclass(frozen=True)
class TablePlan:
    name: str
    ablation: Ablation | None
    rows: list[TrainedRow]
    untrained_rows: list[UntrainedRow]


def build_untrained_rows(builder: StageBuilder, ablation: Ablation) -> list[UntrainedRow]:
    rows = []
    if ablation.mixture_row:
        stages = {
            t.name: builder.build_untrained_stage(None, t, MIXTURE) for t in builder.test_sets
        }
        rows.append(UntrainedRow(MIXTURE, None, Replicate(0, (), tests=stages)))
    for name, arm in ablation.get_estimates_arms().items():
        with prefix_errors(f"{name}: estimates"):
            directories = _index_by_test_set(builder, arm.estimates, "DIRECTORY")
            stages = {
                t.name: builder.build_untrained_stage(directories[t.name], t, name)
                for t in builder.test_sets
                if t.name in directories
            }
        rows.append(UntrainedRow(name, arm, Replicate(0, (), tests=stages)))
    return rows


def check_table(builder: StageBuilder, ablation: Ablation) -> None:
    """Raise BadInput for a column or a cited figure that the table cannot show."""
    metrics = list(builder.base.evaluate.metrics)
    for column in ablation.columns or []:
        if column not in (*metrics, *EXTRA_COLUMNS):
            raise BadInput(
                f"columns: {column!r} is neither in evaluate.metrics ({', '.join(metrics)}) nor "
                f"one of {', '.join(EXTRA_COLUMNS)}"
            )
    if not (shown := [name for name in metrics if name in (ablation.columns or metrics)]):
        raise BadInput(f"columns: expected at least one of the metrics {', '.join(metrics)}")
    for name, row in ablation.cited.items():
        with prefix_errors(f"cited.{name}.scores"):
            for scores in get_cited_scores(builder, row).values():
                if missing := [metric for metric in scores if metric not in shown]:
                    raise BadInput(
                        f"the table has no column for the metric {missing[0]!r}; it has "
                        f"{', '.join(shown)}"
                    )


def get_cited_scores(builder: StageBuilder, row: CitedRow) -> dict[str, dict[str, float]]:
    """Return the figures of `row` by test set and metric."""
    by_metric = {key: value for key, value in row.scores.items() if isinstance(value, float)}
    by_test_set = {key: value for key, value in row.scores.items() if isinstance(value, dict)}
    example = "{si_snri: 14.9}"
    if by_metric and (by_test_set or builder.study.test_sets):
        raise _build_nesting_error(builder, example)
    return {"": by_metric} if by_metric else _index_by_test_set(builder, by_test_set, example)


def _index_by_test_set[T](
    builder: StageBuilder, values: dict[str, T] | T, example: str
) -> dict[str, T]:
    """Validate `values`: a mapping by test set, or without named test sets a single value."""
    names = list(builder.study.test_sets)
    if isinstance(values, dict) != bool(names):
        raise _build_nesting_error(builder, example)
    if not isinstance(values, dict):
        return {"": values}
    if unknown := [name for name in values if name not in names]:
        raise BadInput(format_unknown_name("test set", unknown[0], names))
    return values


def _build_nesting_error(builder: StageBuilder, example: str) -> BadInput:
    if name := builder.test_sets[0].name:
        return BadInput(f"expected a mapping by test set, as in {{{name}: {example}}}")
    return BadInput(f"expected {example}, since the study has no {TEST_SETS}")
