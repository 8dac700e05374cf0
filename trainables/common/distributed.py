"""The rank, device and collectives of one worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class DistributedContext:
    """This worker's position in its group.

    With `world_size` above 1, a process group must exist.
    """

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    rank: int = 0
    world_size: int = 1
    loader_processes: int = 0
    cache_directory: Path | None = None  # on this node; it outlives trials and studies
    gpu_fraction: float = 1  # below 1 where other workers share the device
    report_progress: Callable[[], None] = lambda: None  # called for each step and each scored clip

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def gpu_memory_bytes(self) -> float:
        """This worker's share of its GPU's memory."""
        return self.gpu_fraction * torch.cuda.get_device_properties(self.device).total_memory

    def shard_items[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's share of `items`. There is no padding, so it may be empty."""
        return items[self.rank :: self.world_size]

    def all_gather_items[T](self, items: list[T]) -> list[T]:
        if not self.is_distributed:
            return items
        shards: list[Any] = [None] * self.world_size
        dist.all_gather_object(shards, items)
        return list(chain.from_iterable(shards))

    def broadcast_result[T](self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0, and return its result on all ranks."""
        return self.all_gather_items([compute()] if self.rank == 0 else [])[0]

    def all_reduce_mean(self, value: torch.Tensor) -> torch.Tensor:
        if self.is_distributed:
            value = value.clone()
            dist.all_reduce(value)
        return value / self.world_size
