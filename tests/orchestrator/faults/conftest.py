"""Real servers, in a network that has nothing but loopback."""

import ctypes
import json
import os
import pickle
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import boto3
import matplotlib
import numpy as np
import pandas as pd
import psutil
import pytest
from filelock import FileLock
from moto.server import ThreadedMotoServer

from avsweep import models, orchestrator, reports, search_spaces, trainables

CLONE_NEWNET = 0x40000000
HOSTS = "192.0.2."
RAY = Path(sys.executable).with_name("ray")
SECRET = "s3cr3t-0f-the-tests"
STUDY = """
recipe: separator:Slow
preset: tiny
data: {path: synthetic}
evaluate: {metrics: [si_snri]}
search:
  trials: 6
  early_stopping: {grace_epochs: 1, reduction: 2}
  space: {train.lr: {low: 1e-3, high: 0.1, log: true}}
ablations: {taps: {vary: {taps: [3]}}}
seeds: 2
train: {log_every_steps: 2}
resources: {parallel: 1, cpus_per_worker: 1}
"""


@pytest.fixture(scope="module", autouse=True)
def loopback_only(tmp_path_factory, program):
    """Moves this thread, and so all processes that it starts, into a new network namespace."""
    libc, outside = ctypes.CDLL(None), Path("/proc/thread-self/ns/net")
    if not outside.exists() or os.geteuid():
        needs = "needs root on Linux, as under `unshare --map-root-user --net --mount`"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(needs)
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": str(home),
        "MPLCONFIGDIR": matplotlib.get_cachedir(),  # otherwise it indexes the fonts again
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_AUTH_TOKEN": "t0ken-0f-the-tests",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
        "NO_PROXY": "*",
    }
    with outside.open() as original_namespace, pytest.MonkeyPatch.context() as patch:
        assert libc.unshare(CLONE_NEWNET) == 0
        # A Ray cluster needs addresses other than 127.0.0.1, and finds its own from the route.
        steps = ["link set lo up", *(f"address add {HOSTS}{n}/32 dev lo" for n in range(1, 9))]
        steps += [f"route add default dev lo src {HOSTS}1"]
        subprocess.run([program("ip"), "-batch", "-"], input="\n".join(steps).encode(), check=True)
        patch.delenv("GLOO_SOCKET_IFNAME", raising=False)
        for name, value in environment.items():
            patch.setenv(name, value)
        yield
        assert libc.setns(original_namespace.fileno(), CLONE_NEWNET) == 0


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {seconds} s"
        time.sleep(0.1)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        processes = [root, *root.children(recursive=True)]
        for descendant in processes:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
    process.wait()


class TcpProxy:
    """Forwards to a server, and can drop all connections without affecting its state."""

    def __init__(self, server_port):
        self.server_port, self.port, self.sockets = server_port, find_free_port(), []
        self.address = f"http://127.0.0.1:{self.port}"
        self.start_forwarding()

    def start_forwarding(self):
        if not self.sockets:
            self.sockets.append(listener := socket.create_server(("127.0.0.1", self.port)))
            threading.Thread(target=self._accept_connections, args=[listener], daemon=True).start()

    def drop_connections(self):
        while self.sockets:
            with suppress(OSError), self.sockets.pop(0) as connection:
                connection.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self, listener):
        with suppress(OSError):
            while True:
                connections = (
                    listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self.server_port)),
                )
                self.sockets = [s for s in self.sockets if s.fileno() >= 0] + list(connections)
                for pair in (connections, connections[::-1]):
                    threading.Thread(target=self._forward_data, args=pair, daemon=True).start()

    def _forward_data(self, source, target):
        with suppress(OSError), source:
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def s3_server(loopback_only):
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    proxy = TcpProxy(server.get_host_and_port()[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.address)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        proxy.client, proxy.secret = boto3.Session().client("s3"), SECRET
        yield proxy
    proxy.drop_connections()
    server.stop()


@pytest.fixture
def s3(s3_server, study):
    """With an empty bucket, named after the test's `study`."""
    s3_server.start_forwarding()
    s3_server.client.create_bucket(Bucket=study.tag)
    s3_server.storage = f"storage=s3://{study.tag}/my runs"
    return s3_server


@pytest.fixture
def mlflow_server(s3, study, tmp_path):
    """Its artifacts go to S3."""
    port = find_free_port()
    options = f"--backend-store-uri sqlite:///server.db --host 127.0.0.1 --port {port} --workers 1"
    options += f" --artifacts-destination s3://{study.tag}/artifacts"
    command = [sys.executable, "-m", "mlflow", "server", *options.split()]
    with (tmp_path / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)
    try:
        wait_until(lambda: is_port_open(port))
        yield (proxy := TcpProxy(port))
        proxy.drop_connections()
    finally:
        kill_tree(server)


class RayTestCluster:
    """A Ray cluster. Only the head can access the tests' directories and avsweep's code."""

    def __init__(self, hidden):
        self.hidden, self.processes = hidden, []
        self.root = Path(tempfile.mkdtemp(prefix="nodes", dir="/tmp"))
        self.port, self.dashboard = find_free_port(), find_free_port()
        self.jobs = f"http://127.0.0.1:{self.dashboard}"
        # `--address auto` finds the cluster through this.
        self.environment = {"RAY_TMPDIR": str(self.root / "0")}

    @property
    def address(self):
        return f"{HOSTS}1:{self.port}"

    def start_head(self, cpus, *options, dashboard=False):
        fast_health_checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        options += (f"--port={self.port}", f"--system-config={json.dumps(fast_health_checks)}")
        options += (f"--include-dashboard={dashboard}", f"--dashboard-port={self.dashboard}")
        return self._start_node(
            [], "--head", f"--node-ip-address={HOSTS}1", f"--num-cpus={cpus}", *options
        )

    def add_node(self, cpus=1):
        packages = (models, orchestrator, reports, search_spaces, trainables)
        hidden = [self.hidden, *(Path(package.__path__[0]).resolve() for package in packages)]
        mounts = [f"mount -t tmpfs none {shlex.quote(str(directory))}" for directory in hidden]
        mount_namespace = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            " && ".join([*mounts, 'exec "$@"']),
            "sh",
        ]
        host = f"--node-ip-address={HOSTS}{len(self.processes) + 1}"
        return self._start_node(
            mount_namespace, f"--address={self.address}", host, f"--num-cpus={cpus}"
        )

    def _start_node(self, wrapper, *options):
        directory = self.root / str(len(self.processes))
        directory.mkdir()
        (directory / "ray_bootstrap_config.yaml").write_text("{}")
        environment = dict.fromkeys(
            ["TMPDIR", "RAY_TMPDIR", "AVSWEEP_CACHE", "HOME"], str(directory)
        )
        environment["PYTHONUNBUFFERED"] = "1"
        fixed = ["--block", "--object-store-memory=200000000", "--dashboard-agent-listen-port=0"]
        fixed += [] if "--include-dashboard=True" in options else ["--include-log-monitor=false"]
        with (directory / "log").open("w") as log:
            node = subprocess.Popen(
                [*wrapper, RAY, "start", *options, *fixed, f"--temp-dir={directory}/ray"],
                env=os.environ | environment,
                cwd=directory,
                stdout=log,
                stderr=log,
            )
        self.processes.append(node)
        wait_until(lambda: node.poll() is not None or "started" in (directory / "log").read_text())
        assert node.poll() is None, (directory / "log").read_text()
        return node

    def find_processes(self, title, nodes=None):
        processes = []
        for node in filter(lambda node: node.poll() is None, nodes or self.processes):
            for process in psutil.Process(node.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    processes += [process] * " ".join(process.cmdline()).startswith(f"ray::{title}")
        return processes

    def kill_node(self, node):
        kill_tree(node)

    def wait_until_free(self):
        """Wait until no process of a study is left and no resource is reserved."""
        # Importing the classes makes a rename fail here, instead of matching no process.
        from ray import tune
        from ray.train.v2._internal.execution.controller import TrainController
        from ray.train.v2._internal.execution.controller.placement_group_cleaner import (
            PlacementGroupCleaner,
        )
        from ray.train.v2._internal.execution.worker_group import RayTrainWorker

        from avsweep.orchestrator.execution.scheduler import StageScheduler
        from avsweep.orchestrator.execution.tune_trainable import ProxyTrainable

        trainable = tune.with_resources(ProxyTrainable, {"memory": 1})
        actors = RayTrainWorker, TrainController, PlacementGroupCleaner, StageScheduler, trainable
        titles = [actor.__name__ for actor in actors]
        wait_until(lambda: not any(map(self.find_processes, titles)), 30)
        free = "assert ray.available_resources()['CPU'] == ray.cluster_resources()['CPU']"
        check = f"import ray; ray.init({self.address!r}); {free}"
        subprocess.run([sys.executable, "-c", check], check=True, capture_output=True)

    def shut_down(self):
        for node in self.processes:
            kill_tree(node)
        for log in [*self.root.glob("*/log"), *self.root.glob("0/ray/*latest/logs/monitor.*")]:
            print(log, log.read_text()[-3000:])  # pytest shows this if the test failed
        shutil.rmtree(self.root, ignore_errors=True)


@pytest.fixture(scope="module")
def create_cluster(s3_server, tmp_path_factory):
    return lambda: RayTestCluster(tmp_path_factory.getbasetemp())


@pytest.fixture
def nodes(create_cluster):
    yield (cluster := create_cluster())
    cluster.shut_down()


@pytest.fixture(scope="module")
def create_study(create_workspace):
    def create_study_workspace():
        workspace = create_workspace()
        workspace.file.write_text(STUDY)
        shutil.copy(Path(__file__).with_name("separator.py"), workspace.root)
        return workspace

    return create_study_workspace


@pytest.fixture
def study(create_study):
    yield (workspace := create_study())
    for process in workspace.list_processes():
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)


def read_step_losses(workspace):
    """Return the points of each run's step curve in MLflow, including any duplicates."""
    client = workspace.open_mlflow()
    return {
        run.info.run_name: sorted(
            (point.step, point.value)
            for point in client.get_metric_history(run.info.run_id, "step/loss")
        )
        for run in workspace.list_runs()
        if run.data.tags["group"] != "superseded"
    }


@pytest.fixture(scope="module")
def assert_matches_reference_run(create_study, tmp_path_factory, worker_id):
    """Asserts that a study's results equal those of a run without injected faults."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory if worker_id == "master" else directory.parent  # of all test processes

    def read_results(workspace, runs=None):
        tables = [workspace.read_csv(name) for name in ("trials.csv", "tables/taps.csv")]
        states = sorted(
            (r.info.run_name, r.info.status)
            for r in runs or workspace.list_runs()
            if r.data.tags["group"] != "superseded"
        )
        return tables, states, None if runs else read_step_losses(workspace)

    def get_reference_results(overrides):
        path = directory / f"reference{''.join(overrides)}.pickle"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                (reference := create_study()).run(*overrides)
                path.write_bytes(pickle.dumps(read_results(reference)))
        return pickle.loads(path.read_bytes())

    def check_workspace(workspace, *overrides, runs=None):
        tables, states, step_losses = read_results(workspace, runs)
        expected_tables, expected_states, expected_losses = get_reference_results(overrides)
        for actual, expected in zip(tables, expected_tables, strict=True):
            pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1e-5)
        assert set(tables[0].state) == {"complete", "pruned"}
        assert states == expected_states and len(states) == 1 + 6 + 4
        assert "RUNNING" not in dict(states).values()
        assert len(expected_losses["baseline seed=0"]) == 7
        for name, points in (step_losses or {}).items():
            np.testing.assert_allclose(points, expected_losses[name], atol=1e-3)
        assert not workspace.find_orphaned_processes()

    return check_workspace
