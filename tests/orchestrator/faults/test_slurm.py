"""Studies on a real Slurm with two nodes, both on this machine."""

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "examples" / "slurm.sbatch"
SLURM = "--address=slurm"
PAIR = "resources.workers=2"
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.sock,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/%n
SlurmctldPidFile={root}/controller.pid
SlurmdPidFile={root}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7001-7002] CPUs=2 RealMemory=8000
PartitionName=main Nodes=n[1-2] Default=YES
PartitionName=urgent Nodes=n[1-2] PriorityTier=2
"""


def run_slurm(*command, **options):
    return subprocess.check_output(command, text=True, **options).strip()


def wait_for_output(expected, *command):
    deadline = time.monotonic() + 120
    while (actual := run_slurm(*command)) != expected:
        assert time.monotonic() < deadline, f"expected {expected!r}, got {actual!r}"
        time.sleep(0.2)


def wait_for_empty_queue():
    wait_for_output("", "squeue", "--noheader")


@pytest.fixture(scope="module")
def slurm_daemons(loopback_only, program):
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        (root / "slurm.conf").write_text(CONFIG.format(root=root))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", f"{root}/slurm.conf")
        (root / "munge.key").write_bytes(os.urandom(128))
        log = stack.enter_context((root / "daemons.log").open("w"))

        def start_daemon(name, *options):
            daemon = subprocess.Popen([program(name), *options], stdout=log, stderr=log)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        options = (f"--{option}={root}/munge.{suffix}" for option, suffix in files.items())
        start_daemon("munged", "--foreground", "--force", *options)
        start_daemon("slurmctld", "-D", "-c")
        for node in ("n1", "n2"):
            start_daemon("slurmd", "-D", "-N", node)
        wait_for_output("2", "sinfo", "--noheader", "-p", "main", "-t", "idle", "--format=%D")
        yield


@pytest.fixture(autouse=True)
def empty_queue(slurm_daemons):
    yield
    for job_id in run_slurm("squeue", "--noheader", "--format=%i").split():
        run_slurm("scancel", job_id)
    wait_for_empty_queue()


def read_job_id(run):
    run.read_until("runs as Slurm job")
    return re.search(r"runs as Slurm job (\d+)", run.log)[1]


def list_job_processes(study, title):
    processes = (p for p in study.list_processes() if "SLURM_JOB_ID" in p.info["environ"])
    return [p for p in processes if title in " ".join(p.as_dict(["cmdline"], [])["cmdline"])]


def test_job_on_two_nodes_is_requeued_at_its_time_limit(study, assert_matches_reference_run):
    comment = "$(touch injected); 'a' \"b\" %j"
    request = "resources.slurm={nodes: 2, time: 2, memory: 1 GB, options: {hold: true}}"
    quoted_comment = comment.replace("'", "''")
    # The steps alone last as long as the first run, which saves after 96 s.
    arguments = PAIR, "pause=0.7", request, f"resources.slurm.options.comment='{quoted_comment}'"
    with study.start_run(*arguments, SLURM) as run:
        job_id = read_job_id(run)
        run.read_until("is pending (JobHeld")
        run.process.send_signal(signal.SIGINT)
        run.wait_for_exit(130)
    assert run_slurm("squeue", "--noheader", "--format=%k") == comment
    assert "study: pending" in (status := study.run_command("status").stdout)
    assert "JobHeld" in status and "JobHeld" in study.run_command("logs", "study").stderr
    assert "other settings" in study.run(*arguments, "seeds=3", SLURM, status=2).stderr
    assert f"scancel {job_id}" in study.run(*arguments, status=2).stderr

    with study.start_run(*arguments, SLURM) as run:
        assert read_job_id(run) == job_id
        (study.root / "separator.py").write_text("raise SystemExit('edited after submission')")
        follower = study.start_command("logs", "study", "--trial=0", "--follow")
        run_slurm("scontrol", "release", job_id)
        run.read_until("time limit is near")
        run_slurm("scontrol", "update", f"JobId={job_id}", "TimeLimit=20")  # for its second run
        run.read_until("Requeueing Slurm job")
        run.read_until("baseline seed=1: epoch 1")
        workers = list_job_processes(study, "ray::RayTrainWorker")
        assert {worker.environ()["SLURMD_NODENAME"] for worker in workers} == {"n1", "n2"}
        assert "study: running" in study.run_command("status").stdout
        run.wait_for_exit()
        assert "taps=3" in run.process.stdout.read()
    assert "epoch 3/3" in follower.communicate(timeout=60)[0]
    wait_for_empty_queue()
    assert "study: complete" in study.run_command("status").stdout
    assert "[rank 1] training" in study.run_command("logs", "study", "--trial=1").stdout
    assert not list(study.root.rglob("injected"))
    assert_matches_reference_run(study, PAIR)


def test_scancel_ends_one_of_two_studies_on_a_node(
    study, create_study, assert_matches_reference_run
):
    other, same_node = create_study(), "resources.slurm.options=--nodelist=n1"
    endless = "search=null", "ablations=null", "seeds=1", "train.steps_per_epoch=100000", "pause=1"
    with (
        study.start_run(same_node, SLURM) as run,
        other.start_run(same_node, *endless, SLURM) as other_run,
    ):
        job_id, other_id = read_job_id(run), read_job_id(other_run)
        run.read_until("trial 2: lr")
        assert run_slurm("squeue", "--noheader", "--format=%T %N").split() == ["RUNNING", "n1"] * 2

        (server,) = list_job_processes(study, "gcs/gcs_server")
        token = server.environ()["RAY_AUTH_TOKEN"]
        assert server.environ()["RAY_AUTH_MODE"] == "token"
        assert token != os.environ["RAY_AUTH_TOKEN"]
        assert not any(token in str(p.info) for p in psutil.process_iter(["cmdline"]))
        assert token not in run_slurm("scontrol", "write", "batch_script", job_id, "-")

        finished = study.read_finish_times()
        run_slurm("scancel", job_id)
        run.wait_for_exit(1)
        assert "cancelled" in run.log and "Requeueing" not in run.log
        assert not study.find_orphaned_processes()
        assert "study: interrupted" in study.run_command("status").stdout

        # The user's own script resumes the study, beside the other job.
        size = "--nodes=1", "--cpus-per-task=1", "--nodelist=n1", "--wait", "--output=own.log"
        script = EXAMPLE.read_text().replace("--gpus-per-node=4", "")
        arguments = "/dev/stdin", study.file, "--dir", study.work_directory
        environment = os.environ | {"PATH": f"{study.bin_directory}:{os.environ['PATH']}"}
        run_slurm("sbatch", *size, *arguments, input=script, cwd=study.root, env=environment)
        assert finished and finished.items() <= study.read_finish_times().items()
        assert_matches_reference_run(study)

        assert other.read_status()["active"] and not other.read_status()["failures"]
        assert not list(other.work_directory.glob("_store/train/*/checkpoint.pt"))
        run_slurm("scancel", other_id)
        other_run.wait_for_exit(1)
    assert "resuming" not in other_run.log
    assert list(other.work_directory.glob("_store/train/*/checkpoint.pt"))
    assert not other.find_orphaned_processes()

    # A complete study is reported without a job.
    result = study.run(SLURM)
    assert "nothing is left" in result.stderr and "Slurm job" not in result.stderr


def test_preempted_job_is_requeued_until_it_makes_no_progress(study):
    with study.start_run("resources.retries=1", SLURM) as run:
        job_id = read_job_id(run)
        preempt = "srun", "--partition=urgent", "--nodes=2", "--exclusive", "true"
        # A requeue by Slurm itself is neither repeated nor counted.
        for restart_count, command in enumerate(
            [("scontrol", "requeue", job_id), preempt, preempt]
        ):
            while not any(
                int(driver.info["environ"].get("SLURM_RESTART_COUNT", 0)) == restart_count
                for driver in list_job_processes(study, "-m avsweep.orchestrator run")
            ):
                assert run.process.poll() is None, run.process.stderr.read()
                time.sleep(0.2)
            run_slurm(*command)
        run.wait_for_exit(1)
    assert run.log.count(f"Requeueing Slurm job {job_id}") == 1
    assert "no progress in 2 consecutive runs" in run.log
    assert "no progress" in study.run_command("status").stdout


def test_rejected_submission_shows_the_cause(study):
    message = study.run("resources.slurm.partition=absent", SLURM, status=2).stderr
    assert "sbatch: error: invalid partition specified: absent" in message
    too_small = PAIR, "resources.slurm.cpus_per_node=1", SLURM
    assert "cannot run" in study.run(*too_small, status=2).stderr
    assert run_slurm("squeue", "--noheader") == ""
    assert "No study has run" in study.run_command("status").stdout
