"""Reads the weights in a user's checkpoint, without running any pickled code."""

import functools
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...search_spaces.errors import BadInput
from .legacy_format import load_legacy_format

Weights = Mapping[str, Tensor]


class _Placeholder:
    """Replaces an object that is pickled beside the weights."""

    def __new__(cls, *_: object) -> "_Placeholder":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


_PLACEHOLDER_GLOBALS: dict[str, Any] = {
    "argparse.Namespace": _Placeholder,
    "fairseq.data.dictionary.Dictionary": _Placeholder,
    "fairseq.data.encoders.sentencepiece_bpe.SentencepieceBPE": _Placeholder,
    "sentencepiece.SentencePieceProcessor": _Placeholder,
    "numpy._core.multiarray.scalar": _Placeholder,
    "numpy.core.multiarray.scalar": _Placeholder,
    "numpy.dtype": _Placeholder,
    "torch.torch_version.TorchVersion": _Placeholder,
    "lightning.fabric.utilities.data.AttributeDict": OrderedDict,
    "lightning_fabric.utilities.data.AttributeDict": OrderedDict,
    "pytorch_lightning.utilities.parsing.AttributeDict": OrderedDict,
}
# Plain data types, which torch.load allows by default in a zip file.
_PLAIN_GLOBALS = (
    "_codecs.encode",
    "__builtin__.set",
    "collections.Counter",
    "torch.Size",
    "torch.device",
)
_STATE_DICT_KEYS = ("model_state_dict", "state_dict", "model")


def read_weights(path: Path) -> Weights:
    """Return the state dict in `path`, cached per process.

    The caller prefixes errors with the path.
    """
    try:
        stat = path.stat()
        return _read_cached(path, stat.st_size, stat.st_mtime_ns)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None


def select_prefix(weights: Weights, prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}


def check_state_dict(weights: Weights, expected: Weights, description: str) -> None:
    """Raise BadInput unless `weights` has the names and the shapes of `expected`."""
    mismatches = {
        "lacks": [name for name in expected if name not in weights],
        "has the unknown": [name for name in weights if name not in expected],
        "has the wrong shape in": [
            f"{name} ({list(weights[name].shape)}, not {list(tensor.shape)})"
            for name, tensor in expected.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    if messages := [
        f"{kind} {_format_names(names)}" for kind, names in mismatches.items() if names
    ]:
        raise BadInput(f"does not contain the weights of {description}: it {'; '.join(messages)}")


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")


@functools.lru_cache(maxsize=4)
def _read_cached(path: Path, *signature: int) -> Weights:
    with path.open("rb") as file:
        load = _load_zip if zipfile.is_zipfile(file) else _load_legacy
    try:
        saved = load(path)
    except Exception as error:  # the unpickler can raise any exception on damaged bytes
        if needed := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise BadInput(
                f"contains pickled code ({needed[1]}), which is never run; save only its state "
                "dict, with torch.save"
            ) from None
        raise BadInput("is not a PyTorch checkpoint, or is truncated or damaged") from None
    if isinstance(saved, dict):
        for state in [*map(saved.get, _STATE_DICT_KEYS), saved]:
            if isinstance(state, dict) and (weights := _select_tensors(state)):
                return weights
    raise BadInput("contains no weights")


def _load_zip(path: Path) -> Any:
    with torch.serialization.safe_globals(
        [(kind, name) for name, kind in _PLACEHOLDER_GLOBALS.items()]
    ):
        # With mmap, the optimizer state is never read, and a node's workers share the rest.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _load_legacy(path: Path) -> Any:
    return load_legacy_format(
        path, _PLACEHOLDER_GLOBALS | dict.fromkeys(_PLAIN_GLOBALS, _Placeholder)
    )


def _select_tensors(state: dict[Any, Any]) -> Weights:
    return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}
