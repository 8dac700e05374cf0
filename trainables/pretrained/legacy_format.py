"""Reads files from before torch 1.6, which torch.load opens only by running their code.

Such a file is three pickles of headers, the saved object, a list of storage keys, and then each
storage: a count of 8 bytes, and its values. Unpickling yields plain records here, and tensors are
made from them afterwards, so a file can neither call nor change anything of torch's.
"""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _TensorView(NamedTuple):
    key: str
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BufferedReader, replacements: Mapping[str, Any]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 wrote some of these files
        self.dtypes: dict[str, torch.dtype] = {}
        self._allowed = {
            **replacements,
            **{f"torch.{name}": dtype for name, dtype in _DTYPES.items()},
            **{f"torch.cuda.{name}": dtype for name, dtype in _DTYPES.items()},
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *parts: _TensorView(*parts[:4]),
            "torch._utils._rebuild_parameter": lambda view, *_: view,
        }

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._allowed:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return self._allowed[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> str:
        kind, dtype, key, _device, _count, part = pid
        if kind != "storage" or part is not None:
            raise pickle.UnpicklingError("not a whole storage")
        self.dtypes[key] = dtype
        return key


def load_legacy_format(path: Path, replacements: Mapping[str, Any]) -> Any:
    """Return the saved object, with tensors in its dicts.

    `replacements` maps global names to objects.
    """
    with path.open("rb") as file:
        magic, _protocol, _system = (_Unpickler(file, {}).load() for _ in range(3))
        if magic != _MAGIC_NUMBER:
            raise pickle.UnpicklingError("not written by torch.save")
        unpickler = _Unpickler(file, replacements)
        saved = unpickler.load()
        keys = _Unpickler(file, {}).load()
        storages = {key: _read_storage(file, unpickler.dtypes[key]) for key in keys}
    return _build_tensors(saved, storages)


def _read_storage(file: BufferedReader, dtype: torch.dtype) -> Tensor:
    values = torch.empty(int.from_bytes(file.read(8), "little"), dtype=dtype)
    if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
        raise EOFError
    return values


def _build_tensors(saved: Any, storages: Mapping[str, Tensor]) -> Any:
    if isinstance(saved, _TensorView):
        return storages[saved.key].as_strided(saved.size, saved.stride, saved.offset)
    if isinstance(saved, dict):
        return {name: _build_tensors(value, storages) for name, value in saved.items()}
    return saved
