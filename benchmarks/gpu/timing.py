"""Times actions on a device, and lists the kernels that they spend their time in."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import DeviceType, profile

Action = Callable[[], object]

_MIN_SECONDS_PER_REPEAT = 0.2
_REPEATS = 3
_LISTED_KERNELS = 25


def measure_milliseconds(action: Action, device: str) -> float:
    """Return the median time of a call, over repeats of calls that are queued back to back."""

    def measure_seconds(call_count: int) -> float:
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        for _ in range(call_count):
            action()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - started) / call_count

    measure_seconds(1)  # compiles and captures
    call_count = 1 + int(_MIN_SECONDS_PER_REPEAT / measure_seconds(1))
    return 1000 * statistics.median(measure_seconds(call_count) for _ in range(_REPEATS))


def measure_action(action: Action, device: str, with_profile: bool = False) -> dict[str, Any]:
    """Return the time of `action`, the extra time of its first call, and its peak GPU memory."""
    release_memory(device)
    started = time.perf_counter()
    action()
    torch.get_device_module(device).synchronize()
    first_seconds = time.perf_counter() - started
    result: dict[str, Any] = {"ms": measure_milliseconds(action, device)}
    result["startup_s"] = max(0.0, first_seconds - result["ms"] / 1000)
    if device == "cuda":
        result["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        if with_profile:
            result["profile"] = profile_kernels(action)
    return result


def release_memory(device: str) -> None:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def profile_kernels(action: Action) -> list[str]:
    """Return a line for all kernels of one call, and one for each of the costliest."""
    with profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        action()
        torch.cuda.synchronize()
    milliseconds, counts = Counter(), Counter()
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == DeviceType.CUDA:
            for name in ("all", event.name().replace("at::native::", "")[:130]):
                milliseconds[name] += event.duration_ns() / 1e6
                counts[name] += 1
    costliest = milliseconds.most_common(1 + _LISTED_KERNELS)
    return [f"{total:8.2f} ms {counts[name]:6} x {name}" for name, total in costliest]


def measure_bandwidth(device: str) -> float:
    """Return the bytes read and written per second by a copy that no cache holds."""
    source = torch.rand(2**28 if device == "cuda" else 2**24, device=device)
    destination = torch.empty_like(source)
    return 2000 * source.nbytes / measure_milliseconds(lambda: destination.copy_(source), device)
