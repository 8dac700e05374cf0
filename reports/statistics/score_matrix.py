"""A table's test scores, aligned by arm, seed and clip."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..results import Arm
from .intervals import Difference, JackknifeGroups, compute_paired_difference, group_clips

CLEAN = "clean"


@dataclass(frozen=True)
class ScoreMatrix:
    """The scores of one metric on the clips that every finished run could score."""

    scores: np.ndarray  # (arm, seed, clip)
    done: np.ndarray  # (arm, seed); the scores of the other runs are NaN
    clips: pd.DataFrame  # indexed by `get_clip_ids`
    groups: JackknifeGroups
    unscored: int  # the number of dropped clips
    unreferenced: int  # the number of clips without a reference

    def compute_seed_means(self, arm: int) -> np.ndarray:
        """Return the mean of each finished seed of `arm`."""
        return (
            self.scores[arm, self.done[arm]].mean(axis=1) if self.done[arm].any() else np.empty(0)
        )

    def compute_mean(self, arm: int) -> float:
        return float(self.compute_seed_means(arm).mean()) if self.done[arm].any() else math.nan

    def compute_deviation(self, arm: int) -> float:
        means = self.compute_seed_means(arm)
        return float(means.std(ddof=1)) if len(means) > 1 else math.nan

    def compute_contrast(self, weights: dict[int, float]) -> Difference | None:
        """Return the sum of arms with `weights`, over the seeds that all of them finished."""
        seeds = self.done[list(weights)].all(axis=0)
        if not seeds.any():
            return None
        # The weights sum to zero. Subtracting one arm first makes equal arms cancel exactly.
        origin = self.scores[next(iter(weights)), seeds]
        terms = [weight * (self.scores[arm, seeds] - origin) for arm, weight in weights.items()]
        return compute_paired_difference(np.sum(terms, axis=0), self.groups)


def get_clip_ids(scores: pd.DataFrame) -> np.ndarray:
    return scores["mixture"].to_numpy(np.int64) * 2 + scores["target"].to_numpy(np.int64)


def get_finished_scores(arm: Arm) -> dict[int, pd.DataFrame]:
    """Return the scores of the complete runs of `arm`, by seed."""
    return {r.seed: r.scores for r in arm.runs if r.state == "complete" and r.scores is not None}


def build_score_matrices(
    arms: list[Arm], seeds: list[int], columns: Iterable[str]
) -> dict[str, ScoreMatrix]:
    """Return a matrix for each of the score `columns`, under the clean video condition."""
    frames = {
        (row, seeds.index(seed)): scores.loc[scores["condition"] == CLEAN]
        for row, arm in enumerate(arms)
        for seed, scores in get_finished_scores(arm).items()
    }
    empty = pd.DataFrame(columns=["mixture", "target", "talkers", "ratio_db"])
    largest = max(frames.values(), key=len, default=empty)
    clips = largest.set_index(get_clip_ids(largest))
    positions = {
        run: pd.Index(get_clip_ids(f)).get_indexer(clips.index) for run, f in frames.items()
    }
    matrices = {}
    for column in columns:
        scores = np.full((len(arms), len(seeds), len(clips)), np.nan)
        for run, frame in frames.items():
            if column in frame:
                # A clip that the run lacks has the index -1.
                scores[run] = np.append(frame[column].to_numpy(float), np.nan)[positions[run]]
        matrices[column] = _drop_unscored_clips(scores, clips)
    return matrices


def _drop_unscored_clips(scores: np.ndarray, clips: pd.DataFrame) -> ScoreMatrix:
    finite = np.isfinite(scores)
    done = np.asarray(finite.any(axis=2))
    scored = finite[done].all(axis=0) & done.any()
    scored_clips = clips.loc[scored]
    groups = group_clips(scored_clips["mixture"].to_numpy(), scored_clips["talkers"].tolist())
    unscored = int((~scored).sum())
    unreferenced = list(clips["referenced"]).count(False) if "referenced" in clips else 0
    return ScoreMatrix(
        scores[:, :, scored], done & scored.any(), scored_clips, groups, unscored, unreferenced
    )
