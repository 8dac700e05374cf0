"""Times avsweep's command line, as a user calls it."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

AVSWEEP = Path(sys.executable).with_name("avsweep")


def time_command(*arguments: object, program: Path | str = AVSWEEP) -> float:
    command = [program, *map(str, arguments)]
    started = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - started


@contextmanager
def create_scratch_study(
    text: str, description: str | None
) -> Iterator[tuple[Path, list[str], Path]]:
    """Yield a study file, the benchmark's command-line overrides, and a work directory."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as data.path=DIR")
    overrides = parser.parse_args().overrides
    with tempfile.TemporaryDirectory() as name:
        Path(name, "study.yaml").write_text(text)
        yield Path(name, "study.yaml"), overrides, Path(name, "work")
