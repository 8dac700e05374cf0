import multiprocessing
import os

import pytest
import torch

from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.batch import Batch
from avsweep.trainables.dataloading import loader
from avsweep.trainables.dataloading.loader import load_batches


class ProcessIdDataset:
    """Each example contains its index and the id of the process that loaded it."""

    def __getitem__(self, number):
        return Batch(*[torch.tensor([number, os.getpid()])] * len(Batch._fields))


def test_loader_processes_persist_for_dataset_lifetime():
    mixtures, dist_context = ProcessIdDataset(), DistributedContext(loader_processes=1)
    broken_off = load_batches(mixtures, [[0], [1], [2], [3]], dist_context)
    ((_, process),) = next(broken_off).mixture.tolist()
    del broken_off
    later = [
        batch.mixture.tolist() for batch in load_batches(mixtures, [[7, 8], [9]], dist_context)
    ]
    assert later == [[[7, process], [8, process]], [[9, process]]]
    assert process in [child.pid for child in multiprocessing.active_children()]
    del mixtures
    assert process not in [child.pid for child in multiprocessing.active_children()]


def create_groups(lengths):
    """One group of two numbered mixtures for each length."""
    for index, length in enumerate(lengths):
        numbers = [2 * index, 2 * index + 1]
        signal = torch.tensor(numbers, dtype=torch.float32)[:, None].expand(2, length)
        yield numbers, Batch(*[signal] * len(Batch._fields))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("fitting_samples", "expected_sizes"),
    [(100, [2] * 9), (1000, [2, 4, 4, 8]), (10**6, [2, 8, 8])],
)
def test_batches_of_one_length_are_merged_as_memory_allows(
    monkeypatch, device, fitting_samples, expected_sizes
):
    dist_context = DistributedContext(torch.device("cuda"), gpu_fraction=0.01)
    if device == "cpu":
        peak = [0]
        monkeypatch.setattr(DistributedContext, "gpu_memory_bytes", 10**9)
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: peak.append(0))
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: peak[-1])
    bytes_per_sample = loader._GPU_MEMORY_FRACTION * dist_context.gpu_memory_bytes / fitting_samples
    all_numbers, sizes = [], []
    for numbers, batch in loader._merge_by_memory(
        create_groups([100] * 5 + [60] * 4), dist_context
    ):
        assert batch.mixture[:, 0].tolist() == numbers
        used_bytes = int(bytes_per_sample * batch.mixture.numel())
        if device == "cpu":
            peak.append(used_bytes)
        else:
            torch.empty(used_bytes, dtype=torch.uint8, device=device)
        all_numbers += numbers
        sizes.append(len(numbers))
    assert (all_numbers, sizes) == (list(range(18)), expected_sizes)
