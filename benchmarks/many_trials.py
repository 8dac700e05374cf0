"""Whether the driver's memory and the time for a trial stay flat as a search grows."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

STUDY = """
recipe: gaanet
preset: tiny
data: {path: synthetic}
evaluate: {metrics: [si_snri]}
search: {early_stopping: false, space: {train.lr: {low: 1e-5, high: 1e-1, log: true}}}
resources: {parallel: 1, cpus_per_worker: 1}
"""
WINDOW = 40  # trials, over which the time is averaged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    trials, numbers = options.trials, set()
    readings: list[tuple[float, float, int]] = []
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "study.yaml").write_text(STUDY)
        command = [sys.executable, "-m", "avsweep.orchestrator", "run", "study.yaml"]
        run = subprocess.Popen(
            [*command, f"search.trials={trials}", *options.overrides],
            cwd=directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        driver = psutil.Process(run.pid)
        for line in run.stderr or []:
            match = re.match(r"trial (\d+): (SI-SNRi|paused)", line)
            if match and match[1] not in numbers:  # a promotion counts towards the next trial
                numbers.add(match[1])
                cpu_seconds = sum(driver.cpu_times()[:2])
                readings.append((time.perf_counter(), cpu_seconds, driver.memory_info().rss))
        if run.wait():
            sys.exit("the study failed")
    for count in (50, trials // 2, trials):
        (wall, cpu, memory), (wall_before, cpu_before, _) = readings[count - 1 :: -WINDOW][:2]
        print(
            f"At {count} trials: {(wall - wall_before) / WINDOW:.3f} s a trial, of which the driver"
            f" computes {(cpu - cpu_before) / WINDOW:.3f} s; driver memory {memory / 2**20:.0f} MiB"
        )


if __name__ == "__main__":
    main()
