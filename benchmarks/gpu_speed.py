"""Times avsweep on a GPU, beside the authors' code or a plain loop where a row has a peer.

    python benchmarks/gpu_speed.py --gaanet-checkout DIR --espnet-checkout DIR --corpus GRID

The checkouts are github.com/redizzy/GAANet and github.com/espnet/espnet. Each row's function, in
gpu/steps.py or gpu/epochs.py, says what it measures. A line of JSON is printed for each case.
`ratio` is the time of the row's latest case of the peer, over this case's. Use an idle GPU.
"""

import json
import sys
import traceback
from typing import Any

import torch
from gpu import epochs, steps
from gpu.options import create_parser, resolve_directory
from gpu.timing import release_memory

ROWS = {
    "gaanet": (steps.measure_gaanet_step, "gaanet_checkout"),
    "inference": (steps.measure_gaanet_inference, "gaanet_checkout"),
    "cfavss": (steps.measure_cfavss_steps, "espnet_checkout"),
    "example": (steps.measure_example_step, None),
    "epoch": (epochs.measure_epoch, None),
    "sharing": (epochs.measure_sharing, None),
}


def print_case(row: str, case: str, figures: dict[str, Any]) -> None:
    profile = figures.pop("profile", [])
    rounded = {name: round(value, 2) for name, value in figures.items()}
    print(json.dumps({"row": row, "case": case, **rounded}), flush=True)
    for line in profile:
        print(line, file=sys.stderr, flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--gaanet-checkout", type=resolve_directory, metavar="DIR")
    parser.add_argument("--espnet-checkout", type=resolve_directory, metavar="DIR")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; use --device cpu to rehearse")
    for row in options.rows:
        if (checkout := ROWS[row][1]) and not getattr(options, checkout):
            parser.error(f"the row {row} needs --{checkout.replace('_', '-')}")
    failed = False
    for row in options.rows:
        peer_milliseconds = None
        try:
            for case, figures in ROWS[row][0](options):
                if case.startswith("theirs"):
                    peer_milliseconds = figures["ms"]
                elif peer_milliseconds:
                    figures["ratio"] = peer_milliseconds / figures["ms"]
                print_case(row, case, figures)
        except Exception:  # the other rows are still worth their figures
            traceback.print_exc()
            failed = True
        release_memory(options.device)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
