"""Measures one side of one row. A peak never falls, so each has a process of its own."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from .workloads import Workload

_WARM_UP_RUNS = 2


@dataclass(frozen=True)
class Timer:
    threads: int
    repeats: int
    cpu_time: bool

    def measure_seconds(self, action: Callable[[], object], device: str) -> tuple[float, float]:
        """Return the seconds of the first run, and the median after the warm-up."""
        clock, durations = time.process_time if self.cpu_time else time.perf_counter, []
        for _ in range(_WARM_UP_RUNS + self.repeats):
            started = clock()
            action()
            torch.get_device_module(device).synchronize()
            durations.append(clock() - started)
        return durations[0], statistics.median(durations[_WARM_UP_RUNS:])


def measure_reference(workload: Workload, timer: Timer, checkout: Path) -> dict[str, float]:
    from . import reference_models

    _configure_process(timer)
    build = (
        reference_models.build_grid_block_actions
        if workload.row == "tfgridnet"
        else reference_models.build_gaanet_actions
    )
    return _measure_actions(build(workload, checkout), workload, timer)


def measure_avsweep(workload: Workload, timer: Timer, precision: str) -> dict[str, float]:
    from . import avsweep_models

    _configure_process(timer)
    build = (
        avsweep_models.build_grid_block_actions
        if workload.row == "tfgridnet"
        else avsweep_models.build_gaanet_actions
    )
    actions = build(workload, precision)
    figures = _measure_actions(actions, workload, timer)
    product, product_flops = avsweep_models.build_large_matmul(workload, precision)
    rate = product_flops / timer.measure_seconds(product, workload.device)[1]
    forward_floor = avsweep_models.count_forward_flops(workload) / rate
    for name in actions:
        floor = 3 * forward_floor if name == "train" else forward_floor
        figures[f"{name}_over_floor"] = figures[f"{name}_seconds"] / floor
    return figures | {"peak_gflops": rate / 1e9}


def _configure_process(timer: Timer) -> None:
    torch.set_num_threads(timer.threads)
    torch.manual_seed(0)


def _measure_actions(
    actions: dict[str, Callable[[], object]], workload: Workload, timer: Timer
) -> dict[str, float]:
    figures = {}
    for name, action in actions.items():
        first, usual = timer.measure_seconds(action, workload.device)
        figures |= {f"{name}_seconds": usual, f"{name}_first_extra_seconds": first - usual}
        if name == "train":
            figures["peak_mb"] = _get_peak_bytes(workload.device) / 1e6
    return figures


def _get_peak_bytes(device: str) -> int:
    """Return the peak memory: of torch's tensors on a GPU, or of the whole process on a CPU."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
