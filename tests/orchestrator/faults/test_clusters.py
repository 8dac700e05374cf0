"""Studies on Ray clusters whose nodes share no disk."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

from avsweep.orchestrator.cluster.remote import connect_to_cluster
from avsweep.trainables.data.synthetic import get_synthetic_corpus

pytestmark = pytest.mark.slow

PAIR = "resources.workers=2"


@pytest.fixture(scope="module")
def two_nodes(create_cluster):
    """One core each, so that a training on two workers spans both."""
    nodes = create_cluster()
    try:
        nodes.start_head(1, dashboard=True)
        nodes.add_node()
        yield nodes
    finally:
        nodes.shut_down()


def list_bucket(s3, bucket):
    """Return the hash of each object's content, by key."""
    pages = s3.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
    return {item["Key"]: item["ETag"] for page in pages for item in page["Contents"]}


def read_bucket(s3, bucket):
    keys = [key for key in list_bucket(s3, bucket) if not key.endswith((".wav", ".npz"))]
    return {key: s3.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}


def test_training_on_two_nodes_survives_a_dead_worker_and_a_dead_driver(
    study, two_nodes, s3, synthetic_cache, create_study, assert_matches_reference_run
):
    corpus = get_synthetic_corpus(synthetic_cache)
    for path in filter(Path.is_file, corpus.rglob("*")):
        s3.client.upload_file(str(path), study.tag, f"语料 1/{path.relative_to(corpus)}")
    data = f"data.path=s3://{study.tag}/语料 1"
    arguments = s3.storage, data, PAIR
    with study.start_run(*arguments, "--address", two_nodes.address) as run:
        run.read_until("trial 1: lr")
        workers = [
            two_nodes.find_processes("RayTrainWorker", [node]) for node in two_nodes.processes
        ]
        assert [len(some) for some in workers] == [1, 1]
        workers[1][0].kill()
        run.read_until("trial 3: lr")  # nothing resumes if the worker was between two stages
        replacements = two_nodes.find_processes("RayTrainWorker")
        assert len(replacements) == 2 and not {*workers[0], *workers[1]} & {*replacements}
        run.process.kill()
        run.wait_for_exit(-signal.SIGKILL)

    # The workers of a dead driver stop writing.
    time.sleep(2)
    stored = list_bucket(s3, study.tag)
    assert "already running" in create_study().run(s3.storage, status=2).stderr
    two_nodes.wait_until_free()
    assert list_bucket(s3, study.tag) == stored

    study.run(*arguments, "--address=auto", environment=os.environ | two_nodes.environment)
    two_nodes.wait_until_free()
    assert_matches_reference_run(study, PAIR)
    assert list((two_nodes.root / "1").glob("s3/*/*/语料 1/*/*.wav"))
    written = [*read_bucket(s3, study.tag).values(), run.log.encode()]
    written += [path.read_bytes() for path in study.work_directory.rglob("*") if path.is_file()]
    assert not any(s3.secret.encode() in content for content in written)

    # Another machine needs only the bucket.
    storage = "--storage", s3.storage.partition("=")[2]
    logs = create_study().run_command("logs", "study", "--trial=1", *storage).stdout
    assert "[rank 0] training with ***" in logs and "[rank 1] training with ***" in logs
    assert "trial 1: lr" in study.run_command("logs", "study").stdout


def test_job_survives_loss_of_submitting_machine(
    study, two_nodes, s3, assert_matches_reference_run
):
    arguments = s3.storage, PAIR, "--address", two_nodes.jobs
    with study.start_run(*arguments) as run:
        run.read_until("trial 1: lr")
        run.process.kill()
    assert "study: running" in study.run_command("status").stdout
    assert "already running with other" in study.run(*arguments, "seeds=3", status=2).stderr
    assert "study" in study.run_command("report", "study").stdout
    assert "taps=3" in study.run(*arguments).stdout
    assert "study: complete" in study.run_command("status", "study").stdout
    table = (study.work_directory / "study/report/tables/taps.csv").read_bytes()
    study.run_command("report", "study", "--out", "paper")
    assert (study.root / "paper/tables/taps.csv").read_bytes() == table
    script = (
        "import sys; from avsweep.orchestrator import load_model;"
        "print(load_model('study', sys.argv[1], seed=1))"
    )
    command = [sys.executable, "-c", script, study.work_directory]
    assert "study, baseline, seed 1" in subprocess.check_output(command, cwd=study.root, text=True)
    token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    jobs = requests.get(f"{two_nodes.jobs}/api/jobs/", headers=token).text
    assert "avsweep" in jobs and s3.secret not in jobs
    two_nodes.wait_until_free()

    # The storage alone is enough to have the runs here too.
    assert "nothing is left" in study.run(s3.storage).stderr
    assert_matches_reference_run(study, PAIR)


def test_unsatisfiable_cluster_requests_are_rejected(study, two_nodes, s3, synthetic_cache):
    def get_error_message(*arguments, address=two_nodes.address):
        return study.run(*arguments, "--address", address, status=2).stderr

    assert "cannot access" in get_error_message()
    assert "does not exist on the node" in get_error_message(
        s3.storage, f"data.path={get_synthetic_corpus(synthetic_cache)}"
    )
    assert "2 cores and 0 GPUs on 2 nodes" in get_error_message(
        s3.storage, "resources.gpus_per_worker=1"
    )
    assert "cannot connect to a Ray cluster" in get_error_message(s3.storage, address="127.0.0.1:9")
    assert "cannot connect to a Ray Jobs server" in get_error_message(
        s3.storage, address="http://127.0.0.1:9"
    )
    assert "requires `storage: s3://" in get_error_message(address=two_nodes.jobs)
    assert "did you mean 'taps'" in get_error_message(s3.storage, "tapps=1", address=two_nodes.jobs)
    assert not any("train/" in key for key in list_bucket(s3, study.tag))
    assert not study.read_finish_times()


def test_read_only_bucket_is_rejected_before_training(study, s3):
    rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject"}
    rule["Resource"] = f"arn:aws:s3:::{study.tag}/*"
    s3.client.put_bucket_policy(Bucket=study.tag, Policy=json.dumps({"Statement": [rule]}))
    assert "PutObject" in study.run(s3.storage, status=2).stderr
    assert "NoSuchBucket" in study.run("storage=s3://absent", status=2).stderr
    keyed = study.run(f"storage=s3://AKIA:{s3.secret}@bucket", status=2).stderr
    assert "must not contain keys" in keyed and s3.secret not in keyed


def test_killed_node_is_awaited_and_replaced(study, nodes, s3, assert_matches_reference_run):
    nodes.start_head(0)
    first, arguments = nodes.add_node(), (s3.storage, "--address", nodes.address)
    with study.start_run(*arguments, "resources.wait_minutes=0.05") as run:
        run.read_until("Trainings run")
        nodes.kill_node(first)
        run.wait_for_exit(1)
    assert "timed out waiting for a node" in run.log
    second = nodes.add_node()
    with study.start_run(*arguments) as run:
        run.read_until("trial 1: lr")
        nodes.kill_node(second)
        run.read_until("waiting for a node: a training needs 1 worker with 1 core")
        nodes.add_node()
        run.wait_for_exit()
    nodes.wait_until_free()
    assert_matches_reference_run(study)


def test_trials_spread_to_a_node_that_joins(study, nodes, s3):
    nodes.start_head(1)
    endless = "resources.parallel=null", "search.trials=10000", "train.epochs=10000"
    with study.start_run(s3.storage, *endless, "--address", nodes.address) as run:
        run.read_until("1 at a time, more if nodes join")
        run.read_until("trial 0: epoch 1")
        nodes.add_node()
        while (
            len(nodes.find_processes("RayTrainWorker")) < 2
            or len(study.read_status()["active"]) < 2
        ):
            run.read_until("epoch")
        run.process.send_signal(signal.SIGINT)
        run.wait_for_exit(130)
    nodes.wait_until_free()


def test_autoscaler_receives_node_requests(study, nodes, s3, tmp_path, monkeypatch):
    small = {"resources": {"CPU": 1, "object_store_memory": 2 * 10**8}, "node_config": {}}
    config = {
        "cluster_name": "test",
        "provider": {"type": "fake_multinode", "use_node_id_as_ip": True}
        | {"disable_node_updaters": True, "disable_launch_config_check": True},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "small": small | {"min_workers": 0, "max_workers": 1},
        },
        "max_workers": 1,
        "idle_timeout_minutes": 5,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "initialization_commands": [],
        "worker_setup_commands": [],
        "worker_start_ray_commands": [],
    }
    (tmp_path / "cluster.json").write_text(json.dumps(config))
    monkeypatch.setenv("RAY_FAKE_CLUSTER", "1")
    monkeypatch.setenv("AUTOSCALER_UPDATE_INTERVAL_S", "1")
    nodes.port = 6379  # where Ray's simulated nodes look for the head
    nodes.start_head(0, f"--autoscaling-config={tmp_path / 'cluster.json'}")
    alone = "search=null", "ablations=null", "seeds=1"
    log = study.run(s3.storage, *alone, "--address", nodes.address).stderr
    assert "waiting for a node: a training needs 1 worker" in log
    assert study.read_csv("tables/baseline.csv").seeds[0] == 1


@pytest.mark.parametrize("options", [[], ["--no-monitor"]])
def test_kuberay_cluster_autoscales_only_with_its_sidecar(nodes, options):
    nodes.start_head(1, "--labels=ray.io/node-group=head", *options)
    script = (
        f"from {connect_to_cluster.__module__} import connect_to_cluster\n"
        f"with connect_to_cluster({nodes.address!r}, []) as (cluster, _): print(cluster.autoscales)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split()[-1] == str(bool(options))
