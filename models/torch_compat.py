"""The only module that uses private names and options of torch. Check it when upgrading torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_TRACING_OPTIONS = {
    # A search over widths needs graphs for each of them.
    "recompile_limit": 2**16,
    "accumulated_recompile_limit": 2**16,
    "specialize_float": True,
    "optimize_ddp": False,
}
_GRADIENT_OPTIONS = {
    "aggressive_recomputation": True,  # saves little but inputs and sums for the backward pass
    "autograd_cache_allow_custom_autograd_functions": True,
}
_CODE_OPTIONS: dict[str, Any] = {
    # The methods call `materialize_tensor` on what is worth storing. Recompute the rest.
    "realize_reads_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
    "realize_opcount_threshold": 1000,
    "cpp.enable_floating_point_contract_flag": "fast",
    "assert_indirect_indexing": False,
    "size_asserts": False,
}


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes a second."""

    @classmethod
    @override
    def _should_skip_dynamo(cls) -> bool:
        return False


@functools.cache
def compile_dynamic[T](function: Callable[..., T]) -> Callable[..., T]:
    """Compile `function` into one graph for all input lengths."""
    from torch._dynamo import config as tracing
    from torch._functorch import config as gradients
    from torch.fx.experimental import _config as shapes

    # With `fullgraph`, whatever would fall back to eager code is an error instead.
    compiled = torch.compile(function, fullgraph=True, dynamic=True, options=_CODE_OPTIONS)

    def run(*inputs: Any) -> T:
        with (
            tracing.patch(_TRACING_OPTIONS),
            gradients.patch(_GRADIENT_OPTIONS),
            # Lengths that happen to be equal in the first call need not be in the next.
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return compiled(*inputs)

    return run


def list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def scale_tensors(tensors: Sequence[Tensor], factor: Tensor) -> Sequence[Tensor]:
    return torch._foreach_mul(list(tensors), factor)  # pyright: ignore[reportPrivateImportUsage]


def get_version_counter(tensor: Tensor) -> int:
    return tensor._version


def has_onednn_bf16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def end_pool_allocation(device_index: int, pool: Any) -> None:
    """Take the CUDA allocator out of graph capture mode."""
    torch._C._cuda_endAllocateToPool(device_index, pool)
