"""The commands that work on audio and video files. Their docstrings are their help texts."""

import functools
import json
import math
import signal
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from ...search_spaces.errors import BadInput
from ...search_spaces.formatting import format_count
from ...trainables.common.logs import logger
from ...trainables.inference.constants import (
    DEFAULT_CHUNK_SECONDS,
    MAX_CHUNK_SECONDS,
    MIN_CHUNK_SECONDS,
)
from ..constants import DEFAULT_WORK_DIRECTORY, EXIT_FAILURE
from .options import ArmOption, WorkDirectoryOption

Scores = dict[str, float]


def prepare_videos(
    videos: Annotated[
        Path,
        typer.Argument(
            help="A directory with a subdirectory for each speaker, or SPEAKER_name.mp4."
        ),
    ],
    out: Annotated[Path, typer.Argument(help="The corpus: a new directory, or one to resume.")],
    workers: Annotated[
        int | None, typer.Option(min=1, help="Videos in parallel. Default: one for each core.")
    ] = None,
) -> None:
    """Convert videos of talking faces into a corpus of audio and mouth crops."""
    from ..preprocessing.pipeline import prepare_corpus, prepare_on_ray

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    result = prepare_corpus(videos, out, functools.partial(prepare_on_ray, workers=workers))
    print(result.summary)
    if not result.is_complete:
        raise typer.Exit(EXIT_FAILURE)


def separate_recording(
    model: Annotated[str, typer.Argument(help="A study's name, a checkpoint or a saved model.")],
    recording: Annotated[
        Path, typer.Argument(help="An audio file, a video with sound, or a challenge directory.")
    ],
    faces: Annotated[
        list[Path] | None,
        typer.Argument(help="One or two face videos or mouth clips. Default: the recording's own."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("separated"),
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
    arm: ArmOption = None,
    seed: Annotated[int | None, typer.Option(help="Default: the best on validation.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="As in fusion.alpha=0.5 or lips.weights=FILE.")
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(help="MODULE:NAME, if a checkpoint's recipe cannot be inferred.")
    ] = None,
    chunk_seconds: Annotated[
        float,
        typer.Option(min=MIN_CHUNK_SECONDS, max=MAX_CHUNK_SECONDS, help="The length of one chunk."),
    ] = DEFAULT_CHUNK_SECONDS,
    device: Annotated[str | None, typer.Option(help="Default: a GPU if there is one.")] = None,
) -> None:
    """Separate a recording into one WAV file for each face, with a trained model."""
    for path in (recording, *(faces or [])):
        if not path.exists():
            raise BadInput(f"{path} is missing")
    if faces and recording.is_dir():
        raise BadInput(f"{recording} is a directory of scenes with their own faces; omit FACES")
    from ...search_spaces.loader import apply_override
    from ..inference.file_separation import (
        SeparationRequest,
        SeparationWriter,
        find_scenes,
        write_submission,
    )
    from ..inference.loader import load_model

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if recording.is_dir():
        requests = find_scenes(recording, out)
    else:
        requests = [SeparationRequest.from_paths(out, recording, faces or [recording])]
    for request in requests:
        request.check_outputs()
    changes = {}
    for change in settings or []:
        apply_override(changes, change)
    sys.path.append(str(Path.cwd()))  # for a user-defined recipe
    trained_model = load_model(
        model, directory, arm=arm, seed=seed, settings=changes, recipe=recipe, device=device
    )
    logger.info(f"Model: {trained_model}")
    writer = SeparationWriter(trained_model, chunk_seconds)

    if recording.is_dir():
        failure_count = write_submission(writer, requests)
        print(f"Submission: {out} ({len(requests) - failure_count} of {len(requests)} scenes)")
        if writer.missing_face_count:
            print(f"Faces without landmarks, read as black: {writer.missing_face_count}")
        raise typer.Exit(EXIT_FAILURE if failure_count else 0)
    writer.write(requests[0], show_progress=True)
    print(*requests[0].outputs, sep="\n")


def score_audio(
    estimate: Annotated[Path, typer.Option(help="An audio file, or a directory of them.")],
    reference: Annotated[
        Path | None,
        typer.Option(help="The clean speech. Directories are matched by relative path."),
    ] = None,
    mixture: Annotated[Path | None, typer.Option(help="The input, for si_snri and sdri.")] = None,
    metrics: Annotated[
        str,
        typer.Option(
            help="Names, or module:function, separated by commas. Default: the ratios, PESQ, STOI "
            "and ESTOI; without a reference, DNSMOS."
        ),
    ] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    text: Annotated[Path | None, typer.Option(help="The transcript (.txt), for cer.")] = None,
    recogniser: Annotated[
        str | None, typer.Option(help="A Hugging Face model name or a directory, for cer.")
    ] = None,
    language: Annotated[str | None, typer.Option(help="For cer, such as zh.")] = None,
    speaker_model: Annotated[
        str | None, typer.Option(help="A WeSpeaker ONNX file, for spk_sim.")
    ] = None,
    enrolment: Annotated[
        Path | None, typer.Option(help="The speaker's voice, for spk_sim. Default: the reference.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes. Default: one per core; one with cer.")
    ] = None,
) -> None:
    """Score an audio file, or a directory of them."""
    from rich.progress import track

    from ...search_spaces.validation import validate_model
    from ...trainables.metrics.file_scoring import choose_metrics, match_files, score_files
    from ...trainables.metrics.metric_models import MetricModelSettings

    sys.path.append(str(Path.cwd()))  # for user-defined metrics
    paths = _drop_none(
        estimate=estimate, reference=reference, mixture=mixture, text=text, enrolment=enrolment
    )
    model_options = _drop_none(
        recogniser=recogniser, language=language, speaker_model=speaker_model
    )
    settings = validate_model(MetricModelSettings, model_options)
    clips = match_files(paths)
    with redirect_stdout(sys.stderr):  # keeps the output of user-defined metrics out of the results
        names = choose_metrics(metrics.replace(",", " ").split(), paths)
        rows = score_files(clips.values(), names, settings, jobs)
        if estimate.is_dir():
            rows = track(rows, "Scoring", len(clips), console=Console(stderr=True), transient=True)
        scores = dict(zip(clips, list(rows), strict=True))

    valid_scores = {n: [s[n] for s in scores.values() if not math.isnan(s[n])] for n in names}
    means = {name: statistics.fmean(values or [math.nan]) for name, values in valid_scores.items()}
    missing = {name: len(scores) - len(values) for name, values in valid_scores.items()}
    if not as_json:
        _print_table(means, missing, len(scores) if estimate.is_dir() else None)
    elif estimate.is_dir():
        files = {name: _replace_nan_with_none(row) for name, row in scores.items()}
        print(
            json.dumps({"means": _replace_nan_with_none(means), "missing": missing, "files": files})
        )
    else:
        print(json.dumps(_replace_nan_with_none(means)))


def _drop_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _replace_nan_with_none(scores: Scores) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else value for name, value in scores.items()}


def _print_table(means: Scores, missing: dict[str, int], file_count: int | None) -> None:
    from ...trainables.metrics.registry import METRICS

    if file_count:
        print(f"Means over {format_count(file_count, 'file')}")
    width = max(map(len, means))
    for name, mean in means.items():
        metric = METRICS[name]
        value = "no score" if math.isnan(mean) else f"{mean:z8.{metric.decimals}f} {metric.unit}"
        suffix = f"  ({missing[name]:,} without a score)" if file_count and missing[name] else ""
        print(f"{name:{width}}  {value.rstrip()}{suffix}")
