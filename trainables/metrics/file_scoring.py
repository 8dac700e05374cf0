"""`avsweep score`: matches estimates with their references, and scores the files."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path, PurePosixPath

import soundfile
from joblib import Parallel, cpu_count, delayed

from ...models.constants import FRAME_RATE
from ...search_spaces.errors import BadInput, prefix_errors
from ..common.files import index_by_stem, list_files
from ..data.layouts.avse_challenge import SCENE_MIXTURE
from ..media.decoding import AUDIO_SUFFIXES, read_audio
from .base import Enrolment, Target
from .cer import CER
from .dnsmos import DNSMOS
from .metric_models import MetricModelContext, MetricModelSettings
from .registry import METRICS, Scorer, validate_metric_names

ClipFiles = Mapping[str, Path]
"""By role: `estimate`, and any of `reference`, `mixture`, `enrolment` and `text`."""

ALIGNED_ROLES = ("estimate", "reference", "mixture")
# Resampling and a model's stride can shorten a signal by this much.
LENGTH_TOLERANCE_SECONDS = 1 / FRAME_RATE


_DEFAULT_METRICS = ("si_snr", "si_snri", "si_sdr", "sdr", "sdri", "pesq", "stoi", "estoi")
_MIN_CLIPS_PER_PROCESS = 4


def match_files(paths: ClipFiles) -> dict[str, ClipFiles]:
    """Return each clip's files, by name. `paths` must be all files or all directories."""
    if missing := [f"the {role} {p} does not exist" for role, p in paths.items() if not p.exists()]:
        raise BadInput("\n".join(missing))
    if len({path.is_dir() for path in paths.values()}) > 1:
        kinds = (f"{p} is a {'directory' if p.is_dir() else 'file'}" for p in paths.values())
        raise BadInput(f"expected files or directories, got both: {', '.join(kinds)}")
    errors: list[str] = []
    estimate = paths["estimate"]
    clips = _match_directories(paths, errors) if estimate.is_dir() else {estimate.stem: paths}
    for files in clips.values():
        errors += _iter_file_errors(files)
    if errors:
        raise BadInput("\n".join(errors))
    return clips


def _match_directories(paths: ClipFiles, errors: list[str]) -> dict[str, ClipFiles]:
    files_by_role: dict[str, dict[str, Path]] = {}
    for role, directory in paths.items():
        suffixes = (".txt",) if role == "text" else AUDIO_SUFFIXES
        names = index_by_stem(list_files(directory, errors), suffixes)
        if not names:
            raise BadInput(f"{directory} contains no {' or '.join(suffixes)} file")
        files_by_role[role] = {name: directory / names[name] for name in sorted(names)}
    clips: dict[str, ClipFiles] = {}
    for name, estimate in files_by_role["estimate"].items():
        files = {role: by_name[name] for role, by_name in files_by_role.items() if name in by_name}
        if scene_mixture := files_by_role.get("mixture", {}).get(_get_scene_mixture_name(name)):
            # The file with the estimate's name there is its source.
            files["mixture"] = scene_mixture
        clips[name] = files
        missing_roles = (role for role in paths if role not in files)
        errors += [f"{estimate} has no {role} in {paths[role]}" for role in missing_roles]
    # Scoring only the estimates that exist would hide the clips that a model failed on.
    for name, reference in files_by_role.get("reference", {}).items():
        if name not in clips and name != _get_scene_mixture_name(name):
            errors.append(f"{reference} has no estimate in {paths['estimate']}")
    return clips


def _get_scene_mixture_name(name: str) -> str:
    return str(PurePosixPath(name).with_name(SCENE_MIXTURE).with_suffix(""))


def _iter_file_errors(files: ClipFiles) -> Iterator[str]:
    seconds = {}
    for role, path in files.items():
        if role == "text":
            continue
        try:
            with path.open("rb") as file:
                duration = soundfile.info(file).duration
        except soundfile.LibsndfileError as error:
            yield f"{path} cannot be read as audio: {error.error_string}"
        except OSError as error:
            yield f"{path} cannot be read: {error.strerror}"
        else:
            if not duration:
                yield f"{path} contains no samples"
            elif role in ALIGNED_ROLES:
                seconds[path] = duration
    if (
        seconds
        and round(max(seconds.values()) - min(seconds.values()), 6) > LENGTH_TOLERANCE_SECONDS
    ):
        lengths = ", ".join(f"{path} is {duration:.3f} s" for path, duration in seconds.items())
        yield f"the lengths differ by more than {LENGTH_TOLERANCE_SECONDS * 1000:.0f} ms: {lengths}"


def choose_metrics(requested: Sequence[str], roles: Collection[str]) -> list[str]:
    """Return the `requested` metrics, or the defaults that the file `roles` allow."""

    def list_missing_inputs(name: str) -> list[str]:
        available = {*roles, "enrolment"} if "reference" in roles else roles
        return [need for need in METRICS[name].needs if need not in available]

    if not requested:
        return [name for name in _DEFAULT_METRICS if not list_missing_inputs(name)] or [
            m.name for m in DNSMOS
        ]
    validate_metric_names(requested)
    if errors := [
        f"{name} needs --{need}" for name in requested for need in list_missing_inputs(name)
    ]:
        raise BadInput("\n".join(errors))
    return list(dict.fromkeys(requested))


def score_files(
    clips: Collection[ClipFiles],
    metrics: Sequence[str],
    settings: MetricModelSettings,
    jobs: int | None,
) -> Iterator[dict[str, float]]:
    """Yield each clip's scores, in order. A missing score is NaN."""
    if jobs is None:
        # A recogniser already uses all cores or the GPU, and each copy would take gigabytes.
        jobs = 1 if CER.name in metrics else min(cpu_count(), len(clips) // _MIN_CLIPS_PER_PROCESS)
    jobs = max(1, min(jobs, len(clips)))
    metric_models = MetricModelContext(settings, threads=max(1, cpu_count() // jobs), device=None)
    tasks = (delayed(_score_clip)(files, metrics, metric_models) for files in clips)
    return Parallel(jobs, return_as="generator")(tasks)  # pyright: ignore[reportReturnType]


def _score_clip(
    files: ClipFiles, metrics: Sequence[str], metric_models: MetricModelContext
) -> dict[str, float]:
    signals = {role: _read_file(files[role], read_audio) for role in ALIGNED_ROLES if role in files}
    min_length = min(map(len, signals.values()))
    signals = {role: signal[:min_length] for role, signal in signals.items()}
    clean = files.get("enrolment", files.get("reference"))
    target = Target(
        text=_read_file(files["text"], lambda p: p.read_text("utf-8-sig"))
        if "text" in files
        else None,
        enrolment=Enrolment(lambda: [_read_file(clean, read_audio)]) if clean else None,
        metric_models=metric_models,
    )
    scorer = Scorer(signals.get("reference"), signals.get("mixture"), target, keep_level=True)
    with redirect_stdout(sys.stderr):  # pool processes inherit the command's standard output
        return scorer.score_estimate(signals["estimate"], metrics)


def _read_file[T](path: Path, read: Callable[[Path], T]) -> T:
    with prefix_errors(path):
        try:
            return read(path)
        except (OSError, ValueError, RuntimeError) as error:  # the last is soundfile's
            raise BadInput(error) from None
