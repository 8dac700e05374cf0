"""Checks that avsweep works on this machine's GPU, from its kernels to whole studies.

    python benchmarks/gpu_acceptance.py --corpus GRID --rirs DIR --noise DIR

It keeps going after a failure, writes a log for each check to --out, and prints a table. The exit
status is 1 if any check failed. `--device cpu` rehearses it at tiny size.
"""

import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from gpu import checks
from gpu.options import create_parser

# The checks of one sequence run in order. Sequences run in parallel, as far as the cores allow.
SEQUENCES = [
    [checks.check_gpu_tests],
    [checks.check_gaanet_study, checks.check_separate],
    [checks.check_faults],
    [checks.check_cfavss_study, checks.check_collectives],
]
CORES_PER_SEQUENCE = 4

Check = Callable[[checks.Context], str]


def get_name(check: Check) -> str:
    return check.__name__.removeprefix("check_")


def main() -> None:
    parser = create_parser(__doc__)
    names = [get_name(check) for sequence in SEQUENCES for check in sequence]
    parser.add_argument("--out", type=Path, default=Path("gpu-acceptance"), metavar="DIR")
    parser.add_argument(
        "--checks", nargs="+", choices=names, default=names, help="separate needs gaanet_study"
    )
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; use --device cpu to rehearse")
    options.out.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()

    def run_check(check: Check, directory: Path) -> tuple[bool, str]:
        log_path, check_started = options.out.resolve() / f"{get_name(check)}.log", time.monotonic()
        log_path.write_text("")
        try:
            passed, summary = True, check(checks.Context(options, directory, log_path))
        except Exception as error:
            passed, summary = False, str(error).strip().partition("\n")[0] or repr(error)
            with log_path.open("a") as log:
                traceback.print_exc(file=log)
                for path in (directory / log_path.stem).rglob("error.txt"):
                    print(path.read_text(), file=log)
        seconds = time.monotonic() - check_started
        row = f"{get_name(check):14}{'passed' if passed else 'FAILED':8}{seconds:5.0f} s  {summary}"
        print(row, file=sys.stderr, flush=True)
        return passed, row

    job_count = max(1, (os.cpu_count() or 1) // CORES_PER_SEQUENCE)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(job_count) as executor:

        def run_sequence(sequence: list[Check]) -> list[tuple[bool, str]]:
            selected = (check for check in sequence if get_name(check) in options.checks)
            return [run_check(check, Path(directory)) for check in selected]

        results = [result for batch in executor.map(run_sequence, SEQUENCES) for result in batch]
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{device}, torch {torch.__version__}, {time.monotonic() - started:.0f} s")
    print(*(row for _, row in results), f"Logs: {options.out}", sep="\n")
    sys.exit(0 if all(passed for passed, _ in results) else 1)


if __name__ == "__main__":
    main()
