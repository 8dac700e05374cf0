"""Workers that break or hang, and machines with proxies, credential files and slow storage."""

import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from avsweep.orchestrator import BadInput
from avsweep.orchestrator.storage.download_cache import download_remote_paths
from avsweep.orchestrator.storage.lease import hold_lease
from avsweep.orchestrator.storage.s3 import S3FileSystem, _get_client
from avsweep.orchestrator.storage.study_store import StudyStore

pytestmark = pytest.mark.slow

NO_SEARCH = "search=null", "seeds=1", "pause=0"

# Loaded by every process, as sitecustomize. It caches a failed lookup for some seconds, as NFS
# does.
NEGATIVE_CACHE = """
import pathlib, time
_missing_since = {}

def _cached(look_up, answer):
    def method(path):
        if "_store" in path.parts and path.suffix in (".json", ".pt") and "group" not in _title():
            if time.time() - _missing_since.get(path, 0) < 4:
                return answer(path)
            if not _exists(path):
                _missing_since[path] = time.time()
        return look_up(path)
    return method

def _title():
    return "group" * ("RayTrainWorker" in open("/proc/self/cmdline").read())

def _raise(path):
    raise FileNotFoundError(path)

_exists = pathlib.Path.exists
pathlib.Path.exists = _cached(_exists, lambda path: False)
pathlib.Path.read_bytes = _cached(pathlib.Path.read_bytes, _raise)
"""
RUN_TWICE = """
import sys
import ray
from avsweep.orchestrator import run

start, failures = ray.init, [Exception("The current node timed out during startup.")]

def time_out_once(**options):
    start(**options)
    if failures:
        raise failures.pop()

ray.init = time_out_once
for seed_count in (1, 2):
    overrides = "search=null", "ablations=null", "pause=0", f"seeds={seed_count}"
    assert run("study.yaml", *overrides, *sys.argv[2:], dir=sys.argv[1]).complete
"""


def test_device_fault_or_a_leak_fails_only_its_own_arm(study):
    arms = "{broken: {fault: corrupts}, large: {greedy: true}, leaky: {fault: leaks}, "
    arms += "later: {greedy: true, train.micro_batch: 1, taps: 3}}"
    log = study.run(*NO_SEARCH, f"ablations.taps={{arms: {arms}}}", status=1).stderr
    assert "broken seed=0 failed: RuntimeError: CUDA error" in log
    assert "large seed=0 failed: out of memory; lower train.micro_batch" in log
    assert study.read_csv("tables/taps.csv").set_index("arm").seeds.to_dict() == {
        "baseline": 1,
        "broken": 0,
        "large": 0,
        "leaky": 1,
        "later": 1,
    }


def test_stalled_worker_is_shown_logged_and_replaced(study):
    (study.root / "hang").touch()
    options = *NO_SEARCH, "ablations=null", "resources.stall_minutes=0.5"
    with study.start_run(*options) as run:
        run.read_until("epoch 1/3")
        time.sleep(13)
        status = study.run_command("status").stdout
        assert re.search(r"baseline seed=0: last step \d+ s ago", status)
        run.wait_for_exit()
    assert "no progress for 0.5 minutes" in run.log and "separator.py" in run.log
    assert "in forward" in next(study.work_directory.glob("_store/train/*/stall.txt")).read_text()


def test_cached_failed_lookups_lose_no_trial(study):
    (study.root / "site").mkdir()
    (study.root / "site/sitecustomize.py").write_text(NEGATIVE_CACHE)
    search_path = filter(None, [str(study.root / "site"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    options = "seeds=1", "pause=0", "ablations=null", "search.trials=2", "train.epochs=2"
    study.run(*options, "search.early_stopping.grace_epochs=2", environment=environment)
    assert list(study.read_csv("trials.csv").state) == ["complete"] * 2


def test_concurrent_studies_train_shared_baseline_once(study):
    options = "search=null", "seeds=1", "ablations=null", "pause=0.5"
    study.database_template = None  # both try to create the schema
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(lambda name: study.run(*options, f"name={name}"), "ab"))
    log = "".join(result.stderr for result in results)
    assert log.count("epoch 1/3") == 1 and "MLflow" not in log


def test_runs_in_one_process_with_a_proxy_a_profile_and_a_failed_start(study, s3, tmp_path):
    (tmp_path / ".aws").mkdir()
    keys = f"aws_access_key_id=test\naws_secret_access_key={s3.secret}\n"
    (tmp_path / ".aws/credentials").write_text(f"[lab]\n{keys}")
    removed = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "NO_PROXY", "no_proxy"
    environment = {name: value for name, value in os.environ.items() if name not in removed}
    environment |= {"HOME": str(tmp_path), "AWS_PROFILE": "lab", "AVSWEEP_TEST_MARK": study.tag}
    with start_proxy(s3) as proxy:
        command = [sys.executable, "-c", RUN_TWICE, study.work_directory, s3.storage]
        environment["http_proxy"] = proxy.address
        result = subprocess.run(command, cwd=study.root, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert b"Ray did not start; retrying" in result.stderr
    assert proxy.methods and "CONNECT" not in proxy.methods


class FaultyProxy(ThreadingHTTPServer):
    """Forwards requests to the S3 server.

    Each of `faults` corrupts one response to a GET of a file.
    """

    def __init__(self, target, faults):
        super().__init__(("127.0.0.1", 0), ProxyHandler)
        self.target, self.faults, self.methods = target, list(faults), []
        self.address = f"http://127.0.0.1:{self.server_port}"

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # otherwise each PUT waits a second for "100 Continue"

    def forward(self):
        self.server.methods.append(self.command)
        if self.command == "CONNECT":
            return self.send_error(502)
        is_spoiled = self.command == "GET" and self.path.endswith(".bin") and self.server.faults
        fault = self.server.faults.pop() if is_spoiled else None
        if fault in ("SlowDown", "RequestTimeout"):
            body = f"<Error><Code>{fault}</Code></Error>".encode()
            return self.send_reply(
                503 if fault == "SlowDown" else 400, {"Content-Length": len(body)}, body
            )
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = self.server.target + self.path.removeprefix(self.server.target)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        send_reply = requests.request(self.command, url, headers=headers, data=content)
        return self.send_reply(
            send_reply.status_code, send_reply.headers, send_reply.content[: 10 if fault else None]
        )

    def send_reply(self, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.close_connection = True
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = forward

    def log_message(self, *arguments):
        pass


def start_proxy(s3, faults=()):
    proxy = FaultyProxy(s3.address, faults)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    return proxy


@pytest.fixture
def new_client():
    _get_client.cache_clear()
    yield
    _get_client.cache_clear()


@pytest.mark.parametrize("faults", [["cut"], ["SlowDown"] * 2, ["RequestTimeout"] * 2])
def test_transient_s3_fault_does_not_abort_a_copy(study, s3, new_client, monkeypatch, faults):
    s3.client.put_object(Bucket=study.tag, Key="data/file.bin", Body=bytes(range(200)))
    with start_proxy(s3, faults) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.address)
        path = download_remote_paths({"lips.weights": f"s3://{study.tag}/data/file.bin"})[
            "lips.weights"
        ]
    with open(path, "rb") as file:  # noqa: PTH123
        assert (file.read(), proxy.faults) == (bytes(range(200)), [])


def test_large_file_is_uploaded_in_parts(study, s3, new_client):
    files, content = S3FileSystem(f"s3://{study.tag}"), os.urandom(20 * 2**20)
    files.write("large.pt", content)
    assert files.read("large.pt") == content and "-" in files.get_info("large.pt").version


def test_only_one_concurrent_driver_gets_lease(study, s3, new_client, tmp_path):
    files, holders = S3FileSystem(f"s3://{study.tag}"), []
    request, has_read = files._call_with_retries, threading.local()
    barrier = threading.Barrier(2)

    def call_after_barrier(operation):
        """Both drivers read the lease before either writes it."""
        result = request(operation)
        if not vars(has_read):
            has_read.value = True
            time.sleep(barrier.wait(10))
        return result

    def start_driver(name):
        with suppress(BadInput), hold_lease(files, StudyStore(tmp_path / name / "study")):
            holders.append(name)
            time.sleep(2)

    files._call_with_retries = call_after_barrier
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(start_driver, "ab"))
    assert len(holders) == 1
