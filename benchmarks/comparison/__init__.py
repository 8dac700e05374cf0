"""The parts of separators.py. They need only torch, NumPy and pydantic."""

import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# The checkout's directories are the `avsweep` namespace, so that a bare GPU host installs nothing.
sys.modules["avsweep"] = types.ModuleType("avsweep")
sys.modules["avsweep"].__path__ = [str(ROOT)]
