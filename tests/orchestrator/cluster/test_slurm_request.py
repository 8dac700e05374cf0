import pytest

from avsweep.orchestrator.cluster.slurm.request import list_sbatch_options
from avsweep.search_spaces.errors import BadInput
from avsweep.search_spaces.loader import load_study


@pytest.fixture
def list_options(tmp_path):
    def list_options_of(resources, *overrides):
        (path := tmp_path / "study.yaml").write_text(f"recipe: gaanet\nresources: {resources}")
        return list_sbatch_options(load_study(path, overrides).resources)

    return list_options_of


@pytest.mark.parametrize(
    ("resources", "cpu_count", "gpu_count"),
    [
        ("{}", 1, 0),
        ("{slurm: {gpus_per_node: 4}}", 16, 4),
        ("{slurm: {gpus_per_node: 4, cpus_per_node: 6}}", 6, 4),
        ("{workers: 8, gpus_per_worker: 1, slurm: {nodes: 2}}", 16, 4),
        ("{parallel: 6, gpus_per_worker: 0.25, cpus_per_worker: 2}", 12, 2),
        ("{workers: 3, slurm: {nodes: 2}}", 2, 0),
    ],
)
def test_omitted_sizes_fit_the_workers(list_options, resources, cpu_count, gpu_count):
    options = list_options(resources)
    assert f"--cpus-per-task={cpu_count}" in options
    assert [o for o in options if "gres" in o] == [f"--gres=gpu:{gpu_count}"] * bool(gpu_count)


@pytest.mark.parametrize(
    "options",
    [
        "[--qos=long, --exclusive, --mail-type=END]",
        "[--qos long, --exclusive, --mail-type END]",
        "--qos=long --exclusive --mail-type END",
        "{qos: long, exclusive: true, mail_type: END, hold: false}",
    ],
)
def test_options_have_several_forms_and_come_last(list_options, options):
    actual = list_options("{}", f"resources.slurm.options={options}")
    assert actual[-3:] == ["--qos=long", "--exclusive", "--mail-type=END"]


def test_values_reach_slurm_as_typed(list_options):
    options = list_options("{slurm: {time: 12:30:00, memory: 64 GiB, account: 1007, partition: 2}}")
    assert {"--time=12:30:00", "--mem=64G", "--account=1007", "--partition=2"} <= set(options)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("memory: 64", "with a unit"),
        ("time: 2 hours", "expected MINUTES"),
        ("options: [script.sh]", "expected --NAME"),
        ("options: [--output=log]", "--output is reserved"),
        ("gpus: 4", "resources.slurm.gpus_per_node"),
    ],
)
def test_invalid_settings_are_rejected(list_options, setting, message):
    with pytest.raises(BadInput, match=message):
        list_options(f"{{slurm: {{{setting}}}}}")
