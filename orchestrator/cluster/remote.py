"""Connects to a running Ray cluster."""

import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any

import psutil

from ...search_spaces.errors import BadInput
from .code_upload import copy_code
from .local import RAY_ENVIRONMENT, create_scratch_directory, open_ray_session, set_environment
from .ray_compat import list_raylet_sockets
from .resources import Cluster, NodeResources

_CONNECT_TIMEOUT_SECONDS = 5


@contextmanager
def connect_to_cluster(address: str, user_modules: Iterable[str]) -> Iterator[tuple[Cluster, Path]]:
    """Connect to `address`, and yield the current nodes and a local scratch directory."""
    with (
        create_scratch_directory() as scratch,
        set_environment(RAY_ENVIRONMENT),
        ExitStack() as stack,
    ):
        import ray

        if address != "auto":
            _check_local_node(address)
        code = [str(path) for path in copy_code(scratch / "code", user_modules)]
        runtime_env = {"py_modules": code, "env_vars": RAY_ENVIRONMENT}
        try:
            # Ray puts the current directory first on the workers' path, ahead of the copy.
            with chdir(scratch / "code"):
                stack.enter_context(open_ray_session({}, address=address, runtime_env=runtime_env))
        except ConnectionError as error:
            raise BadInput(f"--address {address}: {error}") from None
        nodes = [node for node in ray.nodes() if node["Alive"]]
        autoscales = _has_autoscaler(nodes)
        yield Cluster(list(map(NodeResources.from_ray_node, nodes)), False, autoscales), scratch


def _has_autoscaler(nodes: list[dict[str, Any]]) -> bool:
    """Detect an autoscaler from the head node's process arguments.

    KubeRay's runs beside a head that has `--no-monitor`. KubeRay labels its nodes even without an
    autoscaler.
    """
    import ray

    def list_arguments() -> list[str]:
        return [a for p in psutil.process_iter(["cmdline"]) for a in p.info["cmdline"] or []]

    if not any("ray.io/node-group" in node["Labels"] for node in nodes):
        return any(argument.startswith("--autoscaling-config") for argument in list_arguments())
    on_head: Any = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.0001})
    arguments: Any = ray.get(on_head(list_arguments).remote())
    return any(
        argument.startswith(("--autoscaling-config", "--no-monitor")) for argument in arguments
    )


def _check_local_node(address: str) -> None:
    """Raise BadInput unless this machine is a node. Ray would retry for minutes, or abort."""

    if not (parts := re.fullmatch(r"([\w.-]+):(\d{1,5})", address)):
        raise BadInput(f"--address must be auto, HOST:PORT or http://HOST:PORT, got {address}")
    try:
        socket.create_connection((parts[1], int(parts[2])), _CONNECT_TIMEOUT_SECONDS).close()
        sockets = list_raylet_sockets(address, _CONNECT_TIMEOUT_SECONDS)
    except Exception as error:
        raise BadInput(f"cannot connect to a Ray cluster at {address}: {error}") from None
    if not any(Path(path).exists() for path in sockets):
        raise BadInput(
            f"this machine is not a node of the cluster at {address}; run there, "
            f"or submit the study with --address http://{parts[1]}:8265"
        )
