"""The command-line options that the GPU benchmarks share."""

import argparse
from pathlib import Path
from typing import Any


def create_parser(description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
    for name, default in (("corpus", "synthetic"), ("rirs", "simulated"), ("noise", "simulated")):
        parser.add_argument(
            f"--{name}", type=resolve_directory, metavar="DIR", help=f"or {default}"
        )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at tiny size"
    )
    return parser


def resolve_directory(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a directory")
    return Path(text).resolve()


def get_data_settings(options: argparse.Namespace, recipe: str) -> dict[str, Any]:
    """Return the `data.*` settings. Only CF-AVSS trains with rooms and noise."""
    settings = {"data.path": str(options.corpus or "synthetic"), "data.split_by": "utterance"}
    if recipe == "cfavss":
        settings["data.rirs"] = str(options.rirs or "simulated")
        settings["data.noise"] = str(options.noise or "simulated")
    return settings
