"""Rejects an oversized model before it exhausts memory or runs for hours."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.nn.modules import module as hooks

from ...search_spaces.errors import BadInput

MAX_PARAMETERS = 2_000_000_000
MAX_LAYERS = 50_000  # constructed, or called in one forward pass
MAX_ACTIVATIONS = 250_000_000  # elements in one layer's output


class _ModelSizeGuard:
    def __init__(self) -> None:
        self.parameter_count, self.layer_count, self.call_count = 0, 0, 0
        self.violation: str | None = None

    def on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        """Count `parameter`.

        Registration precedes initialization, so its memory is still untouched.
        """
        self.parameter_count += 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        self.layer_count += next(module.parameters(recurse=False), None) is None
        if self.parameter_count > MAX_PARAMETERS:
            self._abort(f"has over {MAX_PARAMETERS:,} parameters")
        if self.layer_count > MAX_LAYERS:
            self._abort(f"has over {MAX_LAYERS:,} layers")

    def on_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.call_count += 1
        if self.call_count > MAX_LAYERS:
            self._abort(f"runs over {MAX_LAYERS:,} layers in one pass")
        if isinstance(output, Tensor) and output.numel() > MAX_ACTIVATIONS:
            self._abort(f"has a layer that outputs over {MAX_ACTIVATIONS:,} values for one second")

    def _abort(self, violation: str) -> NoReturn:
        self.violation = violation
        raise MemoryError(violation)


@contextmanager
def enforce_model_limits() -> Iterator[None]:
    """Raise BadInput if the model that is built and run in the block exceeds the limits."""
    guard = _ModelSizeGuard()
    try:
        with (
            hooks.register_module_parameter_registration_hook(guard.on_parameter),
            hooks.register_module_forward_hook(guard.on_forward),
        ):
            yield
    except Exception:
        if guard.violation:
            raise BadInput(f"the model {guard.violation}; check its sizes") from None
        raise
