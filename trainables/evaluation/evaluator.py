"""Scores a trained model clip by clip, and computes its audio samples and embeddings."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models.lips.front_end import is_audio_only
from ..common.distributed import DistributedContext
from ..data.batch import Batch, collate_examples
from ..data.datasets import EvaluationDataset
from ..data.simulation.scene import VISIBLE_SPEAKERS
from ..dataloading.loader import load_evaluation_batches
from ..losses.permutation import match_speakers
from ..metrics.metric_models import MetricModelSettings
from ..metrics.pool import MetricPool
from ..metrics.scorer_factory import ScorerFactory

WRONG_LIPS = "si_snri_wrong_lips"

Postprocessor = Callable[[Any], Tensor]
"""Converts a model's outputs to estimates (batch, 2, time) for one post-hoc configuration."""

_EMBEDDED_MIXTURES = 100


@torch.no_grad()
def score_clips(
    model: Callable[[Tensor, Tensor], Any],
    postprocessors: Sequence[Postprocessor],
    mixtures: EvaluationDataset,
    *,
    metrics: Sequence[str],
    reference: str,
    wrong_lips: bool,
    dist_context: DistributedContext,
    metric_settings: MetricModelSettings | None = None,
) -> list[dict[str, Any]]:
    """Score `model` on `mixtures`, with one forward pass for all `postprocessors`.

    Returns:
        On every rank, a row for each post-hoc configuration and clip: `point`, `mixture`, `target`,
        the clip's metadata and its scores.
    """
    rows = _RowCollector(mixtures, metrics, metric_settings, dist_context)
    network = model if isinstance(model, nn.Module) else None
    needs_matching = network is not None and is_audio_only(network)

    def compute_estimates(batch: Batch) -> list[np.ndarray]:
        outputs = model(batch.mixture, batch.lips)
        signals = [postprocess(outputs) for postprocess in postprocessors]
        if needs_matching:
            signals = [match_speakers(signal, getattr(batch, reference)) for signal in signals]
        return list(map(_to_numpy, signals))

    for numbers, batch in load_evaluation_batches(mixtures, dist_context, network):
        estimates, wrong_lips_estimates = compute_estimates(batch), []
        if wrong_lips and any(
            rows.scorers.describe_scene(number)["referenced"] for number in numbers
        ):
            wrong_lips_estimates = compute_estimates(batch._replace(lips=batch.lips.flip(1)))
        inputs, references = _to_numpy(batch.mixture), _to_numpy(getattr(batch, reference))
        for item, target in np.ndindex(len(numbers), VISIBLE_SPEAKERS):
            rows.add_clip(
                numbers[item],
                target,
                references[item, target],
                inputs[item],
                [estimate[item, target] for estimate in estimates],
                [e[item, target] for e in wrong_lips_estimates] if wrong_lips else None,
            )
    return rows.gather_rows()


def score_estimates(
    read_estimate: Callable[[int, int], np.ndarray] | None,
    mixtures: EvaluationDataset,
    *,
    metrics: Sequence[str],
    reference: str,
    dist_context: DistributedContext,
    metric_settings: MetricModelSettings | None = None,
) -> list[dict[str, Any]]:
    """Score `read_estimate(mixture index, target)`, or with None the unprocessed mixtures.

    Returns:
        The rows of `score_clips`.
    """
    rows = _RowCollector(mixtures, metrics, metric_settings, dist_context)
    for numbers, batch in load_evaluation_batches(mixtures, dist_context):
        inputs, references = _to_numpy(batch.mixture), _to_numpy(getattr(batch, reference))
        for item, target in np.ndindex(len(numbers), VISIBLE_SPEAKERS):
            number = numbers[item]
            estimate = read_estimate(number, target) if read_estimate else inputs[item]
            rows.add_clip(number, target, references[item, target], inputs[item], [estimate], None)
    return rows.gather_rows()


class _RowCollector:
    """Scores this rank's clips, and gathers the rows of all ranks."""

    def __init__(
        self,
        mixtures: EvaluationDataset,
        metrics: Sequence[str],
        metric_settings: MetricModelSettings | None,
        dist_context: DistributedContext,
    ) -> None:
        self.scorers = ScorerFactory(mixtures, metric_settings, dist_context)
        clip_count = VISIBLE_SPEAKERS * len(mixtures) // dist_context.world_size
        self._pool = MetricPool(metrics, dist_context.loader_processes, clip_count)
        self._dist_context = dist_context
        self._entries: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def add_clip(
        self,
        number: int,
        target: int,
        reference: np.ndarray,
        mixture: np.ndarray,
        estimates: Sequence[np.ndarray],
        wrong_lips_estimates: Sequence[np.ndarray] | None,
    ) -> None:
        """Add a row for each of `estimates`. With None, it has no wrong-lips column."""
        self._dist_context.report_progress()
        scorer = self.scorers.create_scorer(number, target, reference, mixture)
        clip = {"mixture": number, "target": target} | self.scorers.get_clip_metadata(
            number, target
        )
        for point, scores in enumerate(self._pool.score_estimates(scorer, estimates)):
            if wrong_lips_estimates:
                control = scorer.score_estimate(wrong_lips_estimates[point], ["si_snri"])
                scores[WRONG_LIPS] = control["si_snri"]
            elif wrong_lips_estimates is not None:
                scores[WRONG_LIPS] = math.nan
            self._entries.append(({"point": point} | clip, scores))

    def gather_rows(self) -> list[dict[str, Any]]:
        self._pool.wait_for_results()
        rows = self._dist_context.all_gather_items(
            [clip | scores for clip, scores in self._entries]
        )
        return sorted(rows, key=lambda row: (row["point"], row["mixture"], row["target"]))


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()


@torch.no_grad()
def separate_clips(
    model: nn.Module,
    postprocess: Postprocessor,
    mixtures: EvaluationDataset,
    clips: Sequence[tuple[int, int]],
    reference: str,
    device: torch.device,
) -> list[np.ndarray]:
    """Return the mixture, reference and estimate (3, time) of each (index, target)."""
    signals = []
    for number, target in clips:
        batch = collate_examples([mixtures[number]]).to(device)
        estimates, references = (
            postprocess(model(batch.mixture, batch.lips)),
            getattr(batch, reference),
        )
        if is_audio_only(model):
            estimates = match_speakers(estimates, references)
        rows = [batch.mixture[0], references[0, target], estimates[0, target]]
        signals.append(torch.stack(rows).float().cpu().numpy())
    return signals


@torch.no_grad()
def embed_speakers(
    model: nn.Module, mixtures: EvaluationDataset, device: torch.device
) -> list[dict[str, Any]]:
    """Return a `speaker` and a `vector` for each target, or nothing if `model` has no `embed`."""
    embed = getattr(model, "embed", lambda mixture, lips: None)
    rows = []
    for number in range(min(len(mixtures), _EMBEDDED_MIXTURES)):
        batch = collate_examples([mixtures[number]]).to(device)
        if (vectors := embed(batch.mixture, batch.lips)) is None:
            break
        speakers = mixtures.describe_scene(number)["speakers"]
        for speaker, vector in zip(speakers, vectors[0].float().cpu().numpy(), strict=True):
            rows.append({"speaker": speaker, "vector": vector})
    return rows
