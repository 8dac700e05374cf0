"""Computes a frozen front end's features ahead of its model, and caches them on disk."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models.constants import LIP_PIXELS
from ...models.lips.frozen import FrozenFrontEnd, list_frozen_front_ends
from ..common.distributed import DistributedContext
from ..common.files import write_atomically
from ..data.batch import Batch
from ..data.settings import DataSettings
from ..task import Task

FEATURE_CACHE_BYTES = 8 * 2**30
# Each shard has its share of the capacity, so a write lists one small directory.
SHARDS = 256


class FeatureStore:
    """An LRU cache on disk, shared by a node's processes without a lock.

    Any I/O error is a miss.
    """

    def __init__(self, directory: Path, capacity_bytes: int = FEATURE_CACHE_BYTES) -> None:
        self._directory, self._shard_bytes = directory, capacity_bytes // SHARDS

    def get(self, key: bytes, shape: tuple[int, int]) -> np.ndarray | None:
        path = self._get_path(key)
        try:
            features = np.fromfile(path, np.float32).reshape(shape)
            os.utime(path)
        except (OSError, ValueError):
            return None
        return features

    def put(self, key: bytes, features: np.ndarray) -> None:
        path = self._get_path(key)
        with suppress(OSError), write_atomically(path, sync=False) as file:
            file.write(features.tobytes())
        with suppress(OSError):  # another process may be evicting too
            self._evict_entries(path.parent)

    def _get_path(self, key: bytes) -> Path:
        return self._directory / f"{key[0] % SHARDS:02x}" / f"{key.hex()}.f32"

    def _evict_entries(self, shard: Path) -> None:
        retained_bytes = 0
        for entry in sorted(os.scandir(shard), key=lambda entry: -entry.stat().st_mtime_ns):
            retained_bytes += entry.stat().st_size
            if retained_bytes > self._shard_bytes:
                Path(entry).unlink()


class LipFeatureCache:
    """Computes and caches a frozen front end's features. Keys hash the pixels, so none is stale.

    Each clip is computed alone and in fp32, with or without a cache, since other clips in a batch
    could change its rounding.
    """

    def __init__(
        self,
        front_end: FrozenFrontEnd,
        dist_context: DistributedContext,
        speakers: int | None = None,
    ) -> None:
        self._front_end, self._device, self._speakers = front_end, dist_context.device, speakers
        self._store = (
            FeatureStore(dist_context.cache_directory / "lip-features")
            if dist_context.cache_directory
            else None
        )
        self._digest = (
            _compute_front_end_digest(front_end, dist_context.device) if self._store else b""
        )
        # Device-to-host copies, with their events.
        self._pending_copies: deque[tuple[bytes, Tensor, Any]] = deque()

    def replace_lips(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the host `batches` with their lips replaced by features on the device."""
        for batch in batches:
            clips = [
                [self._get_features(clip) for clip in scene[: self._speakers]]
                for scene in batch.lips
            ]
            self._store_completed_copies(wait=False)
            yield batch._replace(lips=torch.stack([torch.stack(scene) for scene in clips]))
        self._store_completed_copies(wait=True)

    def _get_features(self, clip: Tensor) -> Tensor:
        if self._store is None:
            return self._compute_features(clip)
        key = hashlib.sha256(self._digest + clip.numpy().tobytes()).digest()
        if (stored := self._store.get(key, (len(clip), self._front_end.features))) is not None:
            features = torch.from_numpy(stored)
            features = features.pin_memory() if self._device.type == "cuda" else features
            return features.to(self._device, non_blocking=True)
        features = self._compute_features(clip)
        copy = features.to("cpu", non_blocking=True)
        event = torch.get_device_module(self._device).Event()
        event.record()
        self._pending_copies.append((key, copy, event))
        return features

    def _compute_features(self, clip: Tensor) -> Tensor:
        return self._front_end(clip[None].to(self._device, non_blocking=True))[0]

    def _store_completed_copies(self, wait: bool) -> None:
        """Store the finished copies. Without `wait`, this never synchronizes with the device."""
        while self._store and self._pending_copies and (wait or self._pending_copies[0][2].query()):
            key, features, event = self._pending_copies.popleft()
            if wait:
                event.synchronize()
            self._store.put(key, features.numpy())


def create_evaluation_cache(
    model: nn.Module, dist_context: DistributedContext
) -> LipFeatureCache | None:
    front_ends = list_frozen_front_ends(model)
    return LipFeatureCache(front_ends[0], dist_context) if len(front_ends) == 1 else None


def create_training_cache(
    task: Task[Any], data: DataSettings, dist_context: DistributedContext
) -> LipFeatureCache | None:
    """Return a cache, or None if there is no frozen front end or the pixels are augmented."""
    front_ends = list_frozen_front_ends(task)
    if len(front_ends) != 1 or data.augment_lips or any(dict(data.damage).values()):
        return None
    return LipFeatureCache(front_ends[0], dist_context, task.trained_speakers)


def _compute_front_end_digest(front_end: FrozenFrontEnd, device: torch.device) -> bytes:
    """Hash the weights' sums and the features of a fixed input, which reflect code and hardware."""
    generator = torch.Generator().manual_seed(0)
    probe = torch.randint(256, (1, 2, LIP_PIXELS, LIP_PIXELS), generator=generator).byte()
    sums = torch.stack([value.sum().float() for value in front_end.state_dict().values()])
    values = torch.cat([sums, front_end(probe.to(device)).flatten()])
    return hashlib.sha256(values.cpu().numpy().tobytes()).digest()
