"""Updates a corpus from a directory of videos, in parallel on Ray, and summarizes the outcome."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import joblib
import psutil

from ...models.constants import FRAME_RATE
from ...search_spaces.errors import BadInput
from ...trainables.common.files import write_atomically
from ...trainables.common.logs import logger
from ...trainables.common.progress import track_progress
from ...trainables.media.face_tracker import check_face_tracker_installed
from ..cluster.local import start_local_cluster
from .contact_sheet import draw_contact_sheet
from .corpus_writer import CorpusWriter, VideoRecord
from .video_discovery import SPEAKER_HINT, Video, describe_speakers, find_videos

CONTACT_SHEET_FILE, OMISSIONS_FILE = "contact-sheet.png", "left-out.csv"

VideoProcessor = Callable[
    [CorpusWriter, Path, list[Video]], Iterable[tuple[Video, VideoRecord | str]]
]

_BYTES_PER_WORKER = 2**30
_QUEUED_PER_WORKER = 4


class PreparationResult(NamedTuple):
    summary: str
    is_complete: bool


def prepare_corpus(directory: Path, out: Path, process_videos: VideoProcessor) -> PreparationResult:
    """Update the corpus `out` from the videos in `directory`, and summarize the outcome."""
    directory, out = directory.expanduser().resolve(), out.expanduser().resolve()
    if not directory.is_dir():
        raise BadInput(
            f"{directory} {'is not a directory' if directory.exists() else 'is missing'}"
        )
    if directory.is_relative_to(out):
        raise BadInput(f"the corpus needs its own directory, but {out} contains the videos")
    check_face_tracker_installed()
    videos, corpus = find_videos(directory), CorpusWriter(out)
    with corpus.acquire_lock():
        logger.info(describe_speakers(videos))
        records, failures = corpus.read_records(), {}
        with_speaker = [video for video in videos if video.speaker]
        pending = [
            v
            for v in with_speaker
            if v.name not in records or not records[v.name].is_current(directory, v)
        ]
        if pending:
            with track_progress("Preparing videos", len(pending), is_enabled=True) as advance:
                for video, outcome in process_videos(corpus, directory, pending):
                    if isinstance(outcome, VideoRecord):
                        records[video.name] = outcome
                    else:
                        failures[video] = f"failed, and is retried in the next run: {outcome}"
                        records.pop(video.name, None)
                    advance(1)
        omissions = _list_omissions(directory, videos, records, failures)
        clips = {name: n for record in records.values() for name, n in record.clips.items()}
        _write_overviews(out, list(clips), omissions)
    lines = _format_summary(out, clips, omissions)
    if other_names := records.keys() - {video.name for video in videos}:
        lines.append(
            f"The clips of {len(other_names)} videos that are not in {directory} were kept."
        )
    return PreparationResult("\n".join(lines), bool(clips) and not failures)


def _list_omissions(
    directory: Path,
    videos: list[Video],
    records: dict[str, VideoRecord],
    failures: dict[Video, str],
) -> list[tuple[str, str, str]]:
    rows = []
    for video in videos:
        record = records.get(video.name) if video.speaker else None
        unknown_speaker = f"its speaker is unknown: {SPEAKER_HINT}"
        reasons = record.left_out if record else [failures.get(video, unknown_speaker)]
        extent = "part" if record and record.clips else "all"
        # An absolute path, which a spreadsheet does not parse as a formula.
        rows += [(str(directory / video.relative), extent, reason) for reason in reasons]
    return rows


def _write_overviews(out: Path, clips: list[str], omissions: list[tuple[str, str, str]]) -> None:
    table = io.StringIO()
    csv.writer(table).writerows([("video", "left_out", "reason"), *omissions])
    with write_atomically(out / OMISSIONS_FILE) as file:
        # Without the byte order mark, Excel assumes its local encoding.
        file.write(table.getvalue().encode("utf-8-sig", "backslashreplace"))
    if clips:
        with write_atomically(out / CONTACT_SHEET_FILE) as file:
            draw_contact_sheet(out, clips, file)
    else:
        (out / CONTACT_SHEET_FILE).unlink(missing_ok=True)


def _format_summary(
    out: Path, clips: dict[str, int], omissions: list[tuple[str, str, str]]
) -> list[str]:
    speakers = {name.partition("/")[0] for name in clips}
    minutes = sum(clips.values()) / FRAME_RATE / 60
    omitted_video_count = sum(extent == "all" for _, extent, _ in omissions)
    return [
        f"Corpus: {out} (clips: {len(clips)}, speakers: {len(speakers)}, minutes: {minutes:.1f})",
        *([f"Contact sheet: {out / CONTACT_SHEET_FILE}"] if clips else []),
        f"Left out: {out / OMISSIONS_FILE} (videos: {omitted_video_count}, segments: "
        f"{len(omissions) - omitted_video_count})",
        *(f"  {Path(video).name}: {reason}" for video, _, reason in omissions[:5]),
    ]


def prepare_on_ray(
    corpus: CorpusWriter, directory: Path, videos: list[Video], workers: int | None
) -> Iterator[tuple[Video, VideoRecord | str]]:
    """Yield each video as it finishes, with its record or its error message."""
    max_workers = min(joblib.cpu_count(), psutil.virtual_memory().total // _BYTES_PER_WORKER)
    workers = max(1, min(workers or max_workers, len(videos)))
    with start_local_cluster(workers, 0):
        import ray
        from ray.exceptions import RayError, RayTaskError

        remote_add = ray.remote(num_cpus=1, max_retries=1)(CorpusWriter.add_video)
        pending, running = iter(videos), {}
        while True:
            for video in islice(pending, _QUEUED_PER_WORKER * workers - len(running)):
                running[remote_add.remote(corpus, directory, video)] = video
            if not running:
                return
            (finished,), _ = ray.wait(list(running))
            try:
                outcome = ray.get(finished)
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                outcome = f"{type(cause).__name__}: {cause}".partition("\n")[0]
            yield running.pop(finished), outcome
