"""The evaluation and showcase stages. This module is a root of the scoring fingerprint."""

import functools
import io
import platform
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from ...trainables.common.distributed import DistributedContext
from ...trainables.data.datasets import EvaluationDataset
from ...trainables.data.simulation.scene import VISIBLE_SPEAKERS
from ...trainables.evaluation.evaluator import (
    WRONG_LIPS,
    Postprocessor,
    embed_speakers,
    score_clips,
    score_estimates,
    separate_clips,
)
from ...trainables.evaluation.exchange import ExportedTestSet, hash_estimates
from ...trainables.inference.output_check import compile_for_inference
from ...trainables.media.decoding import read_audio
from ..stages.config import Configuration
from ..stages.data_indexes import IndexedData
from ..storage.stage_store import AUDIO_SAMPLES, EMBEDDINGS, SCORES, Stage


class StageOutput(NamedTuple):
    result: dict[str, Any]  # the content of the completion marker
    files: dict[str, bytes]


def run_evaluation(
    stage: Stage,
    config: Configuration,
    model: nn.Module,
    data: IndexedData,
    dist_context: DistributedContext,
) -> StageOutput:
    """Score `model` on the stage's split, under each video condition and post-hoc configuration."""
    spec, rows_by_condition = stage.spec, {}
    for condition in ["clean", *spec.get("conditions", [])]:
        mixtures = EvaluationDataset(*data, spec["split"], condition)
        samples = VISIBLE_SPEAKERS * mixtures.total_length
        requested = config.trainings[-1].settings.train.compile
        compile_for_inference(model, samples, dist_context.device, requested)
        rows_by_condition[condition] = score_clips(
            model,
            _build_postprocessors(stage, config),
            mixtures,
            metrics=spec["metrics"],
            reference=spec["reference"],
            wrong_lips=spec["split"] == "test" and condition == "clean",
            dist_context=dist_context,
            metric_settings=config.evaluate,
        )
    return _build_evaluation_output(stage, rows_by_condition, dist_context)


def run_untrained_evaluation(
    stage: Stage,
    config: Configuration,
    directory: str | None,
    cache: Path,
    data: IndexedData,
    dist_context: DistributedContext,
) -> StageOutput:
    """Score the estimates in `directory`, or with None the unprocessed mixtures."""
    files = ExportedTestSet(*data).find_estimates(Path(directory), cache) if directory else {}
    if directory and hash_estimates(files) != stage.spec["estimates"]:
        raise RuntimeError(f"estimates: {directory} has changed since the study started")
    rows = score_estimates(
        (lambda *clip: read_audio(Path(files[clip].path))) if directory else None,
        EvaluationDataset(*data, "test"),
        metrics=stage.spec["metrics"],
        reference=stage.spec["reference"],
        dist_context=dist_context,
        metric_settings=config.evaluate,
    )
    return _build_evaluation_output(stage, {"clean": rows}, dist_context)


def _build_evaluation_output(
    stage: Stage,
    rows_by_condition: dict[str, list[dict[str, Any]]],
    dist_context: DistributedContext,
) -> StageOutput:
    frames = [pd.DataFrame(rows).assign(condition=c) for c, rows in rows_by_condition.items()]
    columns = frames[0].columns.intersection([*stage.spec["metrics"], WRONG_LIPS])
    result = {
        "means": frames[0].groupby("point")[columns].agg("mean").to_dict("records"),  # pyright: ignore[reportCallIssue]
        "hardware": _describe_hardware(dist_context),
    }
    return StageOutput(result, {SCORES: pd.concat(frames, ignore_index=True).to_parquet()})


def run_showcase(
    stage: Stage,
    config: Configuration,
    model: nn.Module,
    data: IndexedData,
    dist_context: DistributedContext,
) -> StageOutput:
    """Separate the stage's example clips, and compute speaker embeddings, on rank 0."""
    if dist_context.rank > 0:
        return StageOutput({}, {})
    mixtures, clips = EvaluationDataset(*data, "test"), stage.spec["clips"]
    (postprocessor,) = _build_postprocessors(stage, config)
    signals = separate_clips(
        model,
        postprocessor,
        mixtures,
        list(clips.values()),
        stage.spec["reference"],
        dist_context.device,
    )
    audio_archive = io.BytesIO()
    np.savez(audio_archive, allow_pickle=False, **dict(zip(clips, signals, strict=True)))
    files = {AUDIO_SAMPLES: audio_archive.getvalue()}
    if rows := embed_speakers(model, mixtures, dist_context.device):
        files[EMBEDDINGS] = pd.DataFrame(rows).to_parquet()
    return StageOutput({"clips": clips, "embeddings": bool(rows)}, files)


def _build_postprocessors(stage: Stage, config: Configuration) -> list[Postprocessor]:
    return [
        functools.partial(config.recipe.finish, settings=config.apply_overrides(point).settings)
        for point in stage.spec["points"]
    ]


def _describe_hardware(dist_context: DistributedContext) -> str:
    if dist_context.device.type == "cuda":
        gpu_count = dist_context.world_size * dist_context.gpu_fraction
        return f"{gpu_count:g} × {torch.cuda.get_device_name(dist_context.device)}"
    cores = dist_context.world_size * torch.get_num_threads()
    return f"{cores} {platform.machine()} CPU core{'s' * (cores > 1)}"
