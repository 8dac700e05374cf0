"""Main effects and two-way interactions of a grid, as contrasts of its cells."""

import math
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

from ..formatting import serialize_setting
from ..results import Table
from .intervals import Difference, apply_holm_correction
from .score_matrix import ScoreMatrix


@dataclass(frozen=True)
class LevelChange:
    """A change of a setting from its first level to another."""

    key: str
    start: Any
    end: Any


@dataclass(frozen=True)
class Effect:
    changes: tuple[LevelChange, ...]  # one for a main effect, two for an interaction
    difference: Difference | None
    p_holm: float
    measured: int  # combinations of the other settings in which all required cells are finished
    possible: int


def compute_grid_effects(table: Table, matrix: ScoreMatrix) -> list[Effect]:
    if table.design != "grid" or len(table.levels) < 2:
        return []
    cells = {
        tuple(serialize_setting(arm.values[key]) for key in table.levels): row
        for row, arm in enumerate(table.arms)
        if matrix.done[row].any() and arm.values.keys() >= table.levels.keys()
    }
    changes_by_key = [_list_level_changes(key, levels) for key, levels in table.levels.items()]
    effect_changes = [
        changes
        for order in (1, 2)
        for keys in combinations(changes_by_key, order)
        for changes in product(*keys)
    ]
    contrasts = [_build_contrasts(changes, table.levels, cells) for changes in effect_changes]
    measured = [[weights for weights in item if weights] for item in contrasts]
    differences = [
        matrix.compute_contrast(_average_contrasts(item)) if item else None for item in measured
    ]
    corrected = apply_holm_correction([d.p if d else math.nan for d in differences])
    counts = zip(map(len, measured), map(len, contrasts), strict=True)
    return [
        Effect(changes, difference, p, *count)
        for changes, difference, p, count in zip(
            effect_changes, differences, corrected, counts, strict=True
        )
    ]


def _list_level_changes(key: str, levels: list[Any]) -> list[LevelChange]:
    # The effect of a toggle is that of turning it on, regardless of the order of its levels.
    start, *others = sorted(levels) if all(isinstance(v, bool) for v in levels) else levels
    return [LevelChange(key, start, end) for end in others]


def _build_contrasts(
    changes: tuple[LevelChange, ...],
    levels: dict[str, list[Any]],
    cells: dict[tuple[str, ...], int],
) -> list[dict[int, float]]:
    """Return each arm's sign per combination of the other settings; {} if incomplete."""
    others = [key for key in levels if key not in {change.key for change in changes}]
    contrasts = []
    for context in product(*(levels[key] for key in others)):
        signs = {}
        for is_changed in product((False, True), repeat=len(changes)):
            values = dict(zip(others, context, strict=True))
            values |= {
                s.key: s.end if m else s.start for s, m in zip(changes, is_changed, strict=True)
            }
            signs[tuple(serialize_setting(values[key]) for key in levels)] = (
                -1
            ) ** is_changed.count(False)
        is_complete = signs.keys() <= cells.keys()
        contrasts.append({cells[cell]: sign for cell, sign in signs.items()} if is_complete else {})
    return contrasts


def _average_contrasts(contrasts: list[dict[int, float]]) -> dict[int, float]:
    return {arm: sign / len(contrasts) for signs in contrasts for arm, sign in signs.items()}
