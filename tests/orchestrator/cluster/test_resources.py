import pytest

from avsweep.orchestrator.cluster import resources


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": 2**30, "slurm/job/step/memory.max": "max"}),
        ("5:cpu:/other\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": 2**30}),
    ],
)
def test_memory_of_a_machine_is_its_cgroups_limit(tmp_path, monkeypatch, membership, files):
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, content in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resources.read_cgroup_memory_limits, "__defaults__", (tmp_path,))
    assert resources.NodeResources.from_local_machine().memory_bytes == 2**30
