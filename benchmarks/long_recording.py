"""Time and peak memory of `avsweep separate`, for a recording and one ten times as long.

The model is the small GAANet with random weights, which cost as much as trained ones. The two
faces are mouth clips, or with --face a video of a whole face, played in a loop.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

from recordings import write_model, write_recording


def measure_separation(directory: Path, seconds: int) -> tuple[float, float]:
    """Return the command's wall time in seconds, and its peak memory in MiB."""
    files = ["model.pt", f"{seconds}.wav", f"{seconds}.mp4", f"{seconds}.mp4"]
    command = [Path(sys.executable).with_name("avsweep"), "separate", *files]
    started = time.perf_counter()
    process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("avsweep separate failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=360, help="of the shorter recording")
    parser.add_argument("--face", type=Path, help="a short video of a whole face")
    arguments = parser.parse_args()
    lengths = [arguments.seconds, 10 * arguments.seconds]
    with tempfile.TemporaryDirectory() as name:
        # In a process of its own, since a child's peak memory starts from its parent's.
        with get_context("spawn").Pool(1) as pool:
            pool.apply(write_model, (Path(name, "model.pt"), "small"))
            pool.starmap(write_recording, [(Path(name), n, arguments.face) for n in lengths])
        short, long = (measure_separation(Path(name), seconds) for seconds in lengths)
    for seconds, (elapsed_seconds, peak) in zip(lengths, (short, long), strict=True):
        print(f"{seconds:6d} s of recording: {elapsed_seconds:7.1f} s, {peak:5.0f} MiB")
    print(f"{long[0] / short[0]:.1f} times the time, {long[1] / short[1]:.2f} times the memory")


if __name__ == "__main__":
    main()
