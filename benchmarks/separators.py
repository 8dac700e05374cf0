"""Times avsweep's separators beside their authors' code, and measures their peak memory.

    python benchmarks/separators.py --gaanet-checkout DIR --espnet-checkout DIR --json

Rows: `paper` and `small` are GAANet at those presets' sizes, beside github.com/redizzy/GAANet.
`tfgridnet` is one block, beside github.com/espnet/espnet. A row without its checkout has no ratios.
Ratios are theirs over ours. The script needs torch, NumPy, pydantic and this checkout, installed or
not. It compiles into an empty cache, unless TORCHINDUCTOR_CACHE_DIR names one.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from comparison.reference_models import ESPNET_FILE, GAANET_FILE
from comparison.timing import Timer, measure_avsweep, measure_reference
from comparison.workloads import Workload

from avsweep.trainables.common.allocator import ALLOCATOR_ENVIRONMENT

ROWS = ["paper", "small", "tfgridnet"]
PRECISIONS = ["fp32", "bf16"]
RATIOS = {
    "train_ratio": "train_seconds",
    "infer_ratio": "infer_seconds",
    "eager_infer_ratio": "eager_infer_seconds",
    "memory_ratio": "peak_mb",
}


def call_in_new_process(
    environment: dict[str, str], function: Callable[..., Any], *inputs: Any
) -> Any:
    spawn = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as process:
        return process.submit(function, *inputs).result()


def measure_row(row: str, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    workload = Workload(row, options.batch, options.seconds, options.device)
    timer = Timer(options.threads, options.repeats, options.cpu_time)
    checkout = options.espnet_checkout if row == "tfgridnet" else options.gaanet_checkout
    sides = {}
    if checkout:
        print(f"{row}: theirs", file=sys.stderr)
        sides["theirs"] = call_in_new_process({}, measure_reference, workload, timer, checkout)
    for precision in options.precisions:
        print(f"{row}: ours in {precision}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as empty:
            cache = {"TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", empty)}
            environment = ALLOCATOR_ENVIRONMENT | cache
            avsweep_value = sides[precision] = call_in_new_process(
                environment, measure_avsweep, workload, timer, precision
            )
        for ratio, figure in RATIOS.items():
            if checkout and figure in avsweep_value:
                avsweep_value[ratio] = (
                    sides["theirs"][figure.removeprefix("eager_")] / avsweep_value[figure]
                )
    return sides


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gaanet-checkout", type=Path, metavar="DIR")
    parser.add_argument("--espnet-checkout", type=Path, metavar="DIR")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--batch", type=int, help="clips in a step, instead of the row's own")
    parser.add_argument("--seconds", type=float, help="a clip's length, instead of the row's own")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for name in ("threads", "batch", "seconds", "repeats"):
        if getattr(options, name) is not None and getattr(options, name) <= 0:
            parser.error(f"--{name} must be positive")
    checkouts = (options.gaanet_checkout, GAANET_FILE), (options.espnet_checkout, ESPNET_FILE)
    for checkout, file in checkouts:
        if checkout and not (checkout / file).is_file():
            parser.error(f"{checkout} does not contain {file}")
    return options


def main() -> None:
    options = parse_options()
    rows = {row: measure_row(row, options) for row in options.rows}
    machine = {"torch": torch.__version__, "device": options.device, "threads": options.threads}
    if options.json:
        default = rows.get("paper", {}).get("fp32", {})
        headline = {ratio: default[ratio] for ratio in RATIOS if ratio in default}
        print(json.dumps(headline | machine | rows))
        return
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    for row, sides in rows.items():
        print(f"\n{row:28}" + "".join(f"{side:>11}" for side in sides))
        for name in sides[options.precisions[0]]:
            cells = (f"{side[name]:.3f}" if name in side else "" for side in sides.values())
            print(f"{name:28}" + "".join(f"{cell:>11}" for cell in cells))


if __name__ == "__main__":
    main()
