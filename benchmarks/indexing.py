"""Times the first indexing of a corpus against reading it, a second check, and their growth.

It writes a corpus of `--clips` clips and one of a tenth as many, into a temporary directory.
"""

import argparse
import hashlib
import io
import os
import pickle
import statistics
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from avsweep.trainables.data.datasets import DynamicMixingDataset, EvaluationDataset
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.data.settings import DataSettings

CLIPS_PER_SPEAKER = 40


def write_corpus(root: Path, clips: int, frames: int) -> None:
    rng = np.random.default_rng(0)
    audio, mouth = io.BytesIO(), io.BytesIO()
    soundfile.write(audio, rng.normal(0, 0.1, frames * 640), 16000, format="WAV")
    np.savez_compressed(mouth, data=255 * rng.integers(2, size=(frames, 96, 96), dtype=np.uint8))
    for clip in range(clips):
        directory = root / f"speaker{clip // CLIPS_PER_SPEAKER:05}"
        directory.mkdir(parents=True, exist_ok=True)
        # The last samples make each clip unlike the others.
        (directory / f"{clip}.wav").write_bytes(audio.getvalue()[:-4] + struct.pack("<I", clip))
        (directory / f"{clip}.npz").write_bytes(mouth.getvalue())
    os.sync()


def evict_page_cache(files: list[Path]) -> None:
    """Evict `files` from the page cache, so that each pass reads them from disk."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


def measure_indexing(directory: Path, clips: int, frames: int, cached: bool) -> dict[str, float]:
    write_corpus(directory / "corpus", clips, frames)
    files = sorted(directory.glob("corpus/*/*"))
    settings = DataSettings(path=str(directory / "corpus"))
    seconds = {}
    evict_page_cache([] if cached else files)
    seconds["read the files"], size = time_call(
        lambda: sum(len(path.read_bytes()) for path in files)
    )
    evict_page_cache([] if cached else files)
    seconds["read and hash them"], _ = time_call(
        lambda: [hashlib.sha256(path.read_bytes()).digest() for path in files]
    )
    evict_page_cache([] if cached else files)
    seconds["index first"], _ = time_call(lambda: build_data_index(settings, directory / "cache"))
    # The small corpus takes a fraction of a second, too little for one timing to settle a ratio.
    checks = [
        time_call(lambda: build_data_index(settings, directory / "cache"))[0] for _ in range(5)
    ]
    seconds["check again"] = statistics.median(checks)
    index = build_data_index(settings, directory / "cache")
    seconds["send to a worker"], _ = time_call(lambda: pickle.loads(pickle.dumps(index)))
    seconds["set up a trial"], _ = time_call(
        lambda: (
            DynamicMixingDataset(index, settings, 0),
            EvaluationDataset(index, settings, "validation"),
        )
    )
    print(f"{clips:,} clips, {size / 1e6:,.0f} MB")
    for name, value in seconds.items():
        print(f"  {name:<20}{value:8.2f} s")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=20_000, help="at least 2,400")
    parser.add_argument("--frames", type=int, default=10, help="of a clip; each takes 3 kB")
    parser.add_argument("--cached", action="store_true", help="leave the files in the page cache")
    arguments = parser.parse_args()
    results = []
    for clips in (arguments.clips // 10, arguments.clips):
        with tempfile.TemporaryDirectory() as directory:
            results.append(
                measure_indexing(Path(directory), clips, arguments.frames, arguments.cached)
            )
    small, large = results
    print(
        f"The first indexing takes {large['index first'] / large['read the files']:.1f} readings."
    )
    for name in ("index first", "check again"):
        print(f"Ten times the clips, {name}: {large[name] / small[name]:.1f} times as long")


if __name__ == "__main__":
    main()
