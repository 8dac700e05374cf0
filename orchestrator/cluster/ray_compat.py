"""The only module that uses private names of Ray. Check it when upgrading Ray.

Imports are local, since Ray reads its environment at import, and Ray Train is slow to import.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, override
from unittest.mock import patch

from ...trainables.common.allocator import disable_gc


def list_raylet_sockets(address: str, timeout_seconds: float) -> list[str]:
    """Return the socket path of each node at `address`, without connecting as a driver."""
    from ray._raylet import GcsClient  # pyright: ignore[reportAttributeAccessIssue]

    nodes = GcsClient(address=address).get_all_node_info(timeout=timeout_seconds)
    return [node.raylet_socket_name for node in nodes.values()]


@contextmanager
def skip_head_services() -> Iterator[None]:
    """Keep `ray.init` from starting the autoscaler, the API server and the log monitor.

    A private instance uses none of them, and `ray.init` has no options for them.
    """
    from ray._private.node import Node

    names = "start_monitor", "start_api_server", "start_log_monitor"
    with patch.multiple(Node, **dict.fromkeys(names, lambda *_, **__: None)):  # pyright: ignore
        yield


def shut_down_ray() -> None:
    """Shut Ray down with SIGKILL. It would wait a second for each process that blocks SIGTERM."""
    import ray
    from ray._private import worker

    for _, process in worker._global_node.live_processes() if worker._global_node else []:
        process.terminate = process.kill
    # If another thread finalizes a Ray handle during the shutdown, Ray exits the process.
    with disable_gc():
        ray.shutdown(wait_for_processes=True)


def run_minimal_trainer(
    train_function: Callable[[], None], autoscales: bool, **options: Any
) -> None:
    """Fit a `DataParallelTrainer` without its helper processes. A placement timeout is no error."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class NoDatasetsCallback(WorkerGroupCallback):
        @override
        def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
            return {"dataset_shard_provider": [None] * len(workers)}

    class NoCoordinatorPolicy(FixedScalingPolicy):
        """Starts no actor to pass resource requests to an autoscaler."""

        @override
        def after_controller_start(self, train_run_context: Any) -> None:
            pass

        @override
        def _maybe_send_resource_request(self) -> None:
            pass

    class MinimalTrainer(DataParallelTrainer):
        @override
        def _initialize_and_run_controller(self, **arguments: Any) -> Any:
            if not autoscales:
                arguments["scaling_policy"] = NoCoordinatorPolicy(self.scaling_config)
            return super()._initialize_and_run_controller(**arguments)

        @override
        def _create_default_callbacks(self) -> list[Any]:
            # Without a dashboard, the cleaner outlives a killed driver. The datasets callback
            # starts a process even when there are no datasets.
            excluded = "PlacementGroupCleanerCallback", "DatasetsCallback"
            callbacks = super()._create_default_callbacks()
            return [
                NoDatasetsCallback(),
                *(c for c in callbacks if type(c).__name__ not in excluded),
            ]

    try:
        MinimalTrainer(train_function, **options).fit()
    except Exception as error:
        if not isinstance(
            getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError
        ):
            raise
