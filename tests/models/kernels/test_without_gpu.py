"""What a CPU can show of the Triton operators: their results, and that they compile."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from avsweep.models.compilation import Fusible
from avsweep.models.gaanet.network import GAANet
from avsweep.models.gaanet.settings import GAANetSettings

pytestmark = pytest.mark.slow


def test_operators_match_their_plain_forms_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_operators.py")]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout


@pytest.mark.parametrize("capability", [86, 90])
def test_operators_compile_and_fit_shared_memory(capability, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    from avsweep.models.kernels.lstm import run_bidirectional_lstm

    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton caches kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    run_kernel, shared_bytes = triton.JITFunction.run, {}

    def compile_kernel(kernel, *args, warmup, **kwargs):
        compiled = run_kernel(kernel, *args, warmup=True, **kwargs)
        shared_bytes[compiled.hash] = compiled.metadata.shared

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    model = GAANet(GAANetSettings(n1=1, n2=1, depth=1, audio_channels=64), 16)
    for module in model.modules():
        if isinstance(module, Fusible):
            module.fused = True
    model(torch.randn(2, 640), torch.randn(2, 3, 16)).sum().backward()
    projected = torch.randn(3, 40, 8 * 192, dtype=torch.bfloat16, requires_grad=True)
    weight, bias = torch.randn(2, 4 * 192, 192), torch.randn(2, 4 * 192)
    run_bidirectional_lstm(projected, weight, bias).sum().backward()
    assert len(shared_bytes) > 20
    assert max(shared_bytes.values()) <= 99 * 1024  # the limit of consumer GPUs
