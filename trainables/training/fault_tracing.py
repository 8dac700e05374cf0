"""Repeats a forward pass operation by operation, to find the source line of a numerical fault."""

import re
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, override

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...models.torch_compat import list_tensors
from ..common.user_code import is_user_frame, silence_user_code
from ..data.batch import Batch
from ..task import Task

# These read only the shape and the type of their tensor argument.
_FACTORY_NAME = re.compile(r"new_\w+|\w+_like|type_as|expand_as|to")
_TORCH_DIRECTORY = f"{torch.__path__[0]}/"


class RecordedPass(NamedTuple):
    """The inputs of a forward pass, with the random state before it."""

    task: Task[Any]
    batch: Batch
    rng_states: tuple[Tensor, Tensor | None]

    @classmethod
    def record(cls, task: Task[Any], batch: Batch) -> "RecordedPass":
        gpu_state = torch.cuda.get_rng_state() if batch.mixture.is_cuda else None
        return cls(task, batch, (torch.get_rng_state(), gpu_state))

    def compute_loss(self) -> Tensor:
        torch.set_rng_state(self.rng_states[0])
        if self.rng_states[1] is not None:
            torch.cuda.set_rng_state(self.rng_states[1])
        return self.task.forward(self.batch).loss  # without the task's hooks


def find_non_finite_operation(recorded: RecordedPass) -> str | None:
    """Return the operation from which the loss's NaN or infinity derives, with its stack."""
    with silence_user_code(), _OperationTracer() as tracer:
        loss = recorded.compute_loss()
    return tracer.get_origin(loss)


def list_detaching_operations(recorded: RecordedPass) -> list[str]:
    """Return the operations in users' code whose input has a gradient and whose output has none."""
    with silence_user_code(), torch.enable_grad(), _OperationTracer() as tracer:
        recorded.compute_loss()
    return list(tracer.detaching_operations)


def find_non_finite_gradient(recorded: RecordedPass) -> str | None:
    """Return the operation whose gradient is the first that is not finite, with its stack.

    Torch's anomaly detection ignores infinity, and so blames a later operation.
    """
    with silence_user_code(), torch.enable_grad():
        with _GradientTracer() as tracer:
            loss = recorded.compute_loss()
        loss.backward()
    return tracer.origin


class _GradientTracer(TorchFunctionMode):
    """Adds a hook to each node of the autograd graph, with the stack that created it."""

    def __init__(self) -> None:
        super().__init__()
        self.origin: str | None = None
        self._nodes: set[Any] = {None}

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        pending: list[Any] = [tensor.grad_fn for tensor in list_tensors(result)]
        while pending:
            if (node := pending.pop()) not in self._nodes:
                self._nodes.add(node)
                node.register_hook(partial(self._check_node, func.__name__, _format_stack(False)))
                pending += (following for following, _ in node.next_functions)
        return result

    def _check_node(self, name: str, stack: str, gradients: Any, _: Any) -> None:
        if self.origin is None and any(map(_is_non_finite, list_tensors(gradients))):
            self.origin = f"The first such gradient is that of {name}:\n{stack}"


class _OperationTracer(TorchFunctionMode):
    """Follows each non-finite tensor to its origin, so that a harmless -inf mask is not blamed."""

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[int, tuple[Tensor, str]] = {}  # the reference keeps the id unique
        self.detaching_operations: dict[str, None] = {}

    def get_origin(self, tensor: Tensor) -> str | None:
        return self._origins.get(id(tensor), (None, None))[1]

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        inputs = list_tensors((args, kwargs))
        non_finite = sorted(filter(_is_non_finite, inputs), key=lambda t: not t.isnan().any())
        result = func(*args, **kwargs or {})
        # The getter of a property, such as `data`, is called `__get__`.
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__  # pyright: ignore[reportFunctionMemberAccess]
        outputs = inputs[:1] if name == "__setitem__" else list_tensors(result)
        for output in filter(_is_non_finite, outputs):
            origin = next(filter(None, map(self.get_origin, non_finite)), None)
            cause = (
                "reads a weight or an input that is not finite"
                if non_finite
                else "has finite inputs"
            )
            self._origins[id(output)] = (
                output,
                origin or f"It originates in {name}, which {cause}:\n{_format_stack(False)}",
            )
        is_detached = any(t.is_floating_point() and not t.requires_grad for t in outputs)
        if (
            (is_detached or name in ("item", "tolist"))
            and any(tensor.requires_grad for tensor in inputs)
            and not _FACTORY_NAME.fullmatch(name)
            and (line := _format_stack(True))
        ):
            self.detaching_operations[line] = None
        return result


def _is_non_finite(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.isfinite().all()


def _format_stack(is_user_call_only: bool) -> str:
    """Format the forward pass's frames outside torch; or only the caller's, if it is a user's."""
    frames = []
    for frame, line in traceback.walk_stack(None):
        if frame.f_code is RecordedPass.compute_loss.__code__:
            break
        if not frame.f_code.co_filename.startswith((_TORCH_DIRECTORY, __file__)):
            frames.append((frame, line))
    if is_user_call_only:
        frames = [entry for entry in frames[:1] if is_user_frame(entry[0])]
    return "".join(traceback.StackSummary.extract(reversed(frames)).format()).rstrip()
