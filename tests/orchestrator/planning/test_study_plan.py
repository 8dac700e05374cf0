import shutil
from collections import Counter

import pytest
import soundfile

from avsweep.orchestrator.cluster.resources import (
    Cluster,
    NodeResources,
    ResourceAllocation,
    allocate_resources,
    apply_gpu_sharing,
)
from avsweep.orchestrator.execution.resource_planning import plan_resources
from avsweep.orchestrator.stages.fingerprint import hash_training_sources
from avsweep.orchestrator.stages.source_hashing import hash_sources
from avsweep.orchestrator.storage.hashing import hash_json
from avsweep.search_spaces.errors import BadInput
from avsweep.search_spaces.study import Resources
from avsweep.trainables.data.synthetic import get_synthetic_corpus
from avsweep.trainables.recipes.cfavss.coarse import CoarseTask
from avsweep.trainables.recipes.cfavss.recipe import CFAVSSRecipe

TABLES = """
model: {n1: 2}
ablations:
  components: {grid: {model.gga: [no, yes], model.amf: [Off, true]}}
  iterations: {vary: {model.n1: [1, 2.0]}}
  named: {arms: {single pass: {model.n1: 1}}}
seeds: 2
"""


def get_stage_ids(plan, kind="train"):
    return {stage.id for stage in plan.list_stages() if stage.kind == kind}


def test_digests_are_canonical():
    assert hash_json({"a": 1, "b": (2.0,)}) == hash_json({"b": [2], "a": 1.0})
    assert len({hash_json(value) for value in (1, True, "1", 1.5)}) == 4


def test_equal_arms_train_once(workspace):
    plan = workspace.write_study(TABLES).build_plan()
    assert len(get_stage_ids(plan)) == 10
    assert [[row.name for row in table.rows] for table in plan.tables] == [
        ["gga=off amf=off", "gga=off", "amf=off", "baseline"],
        ["n1=1", "baseline"],
        ["baseline", "single pass"],
    ]


@pytest.mark.parametrize(
    ("override", "retrains", "rescores"),
    [
        ("model.variant=released", False, False),  # the default, spelt out
        ("name=other", False, False),
        ("resources.workers=2", False, False),
        ("evaluate.metrics=[stoi]", False, True),
        ("evaluate.reference=dry", False, True),
        ("evaluate.conditions=[blur]", False, True),
        ("data.test_mixtures=5", False, True),
        ("train.precision=bf16", True, True),
        ("train.monitor=si_snri", True, True),
        ("data.segment_seconds=1", True, True),
        ("data.validation_mixtures=3", True, True),
        ("seeds=[1]", True, True),
    ],
)
def test_ids_depend_on_stage_inputs(workspace, override, retrains, rescores):
    before, after = workspace.write_study().build_plan(), workspace.build_plan(override)
    assert (get_stage_ids(before) != get_stage_ids(after)) == retrains
    assert (get_stage_ids(before, "evaluate") != get_stage_ids(after, "evaluate")) == rescores


def test_ids_depend_on_data_content_not_path(workspace, synthetic_cache):
    first, second = (
        shutil.copytree(get_synthetic_corpus(synthetic_cache), workspace.root / n) for n in "ab"
    )
    before = workspace.write_study().build_plan(f"data.path={first}")
    assert get_stage_ids(workspace.build_plan(f"data.path={second}"), "evaluate") == get_stage_ids(
        before, "evaluate"
    )

    clip = before.builder.get_index(before.builder.base).splits["test"].clips[0]
    path = second / f"{clip.audio.name}.wav"
    samples, rate = soundfile.read(path)
    soundfile.write(path, samples[::-1], rate)
    after = workspace.build_plan(f"data.path={second}")
    assert get_stage_ids(after) == get_stage_ids(before)
    assert get_stage_ids(after, "evaluate").isdisjoint(get_stage_ids(before, "evaluate"))


def test_refinement_settings_retrain_only_refine_stage(workspace):
    arms = "{a: {fusion.alpha: 0}, b: {fusion.alpha: 1}, c: {refine.loss.over: 1}}"
    workspace.write_study(f"ablations: {{t: {{arms: {arms}}}}}\nseeds: 2", "cfavss")
    kinds = Counter(stage.kind for stage in workspace.build_plan().list_stages())
    assert kinds == {"coarse": 2, "refine": 4, "evaluate": 8}
    assert not get_stage_ids(workspace.build_plan("ablations=null", "fusion.alpha=0"), "refine")


def test_search_independent_stages_are_planned_before_search(workspace):
    workspace.write_study("search: {space: {refine.loss.over: [0.1, 1]}}\nseeds: 2", "cfavss")
    assert Counter(stage.kind for stage in workspace.build_plan().list_stages()) == {"coarse": 3}


def test_training_fingerprint_excludes_metrics_and_later_stages():
    modules = hash_training_sources(CoarseTask)
    for part in ("tfgridnet", "lips", "losses.spectral", "simulation.mixer", "training.trainer"):
        assert any(part in name for name in modules), part
    all_modules = hash_sources([CFAVSSRecipe.__module__, "avsweep.orchestrator.api"])
    for part in ("metrics", "refine", "discriminators", "reports", "presets"):
        assert any(part in name for name in all_modules), part
        assert not any(part in name for name in modules), part


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {ggaa: true}", "did you mean 'model.gga'"),
        ("serach: {trials: 2}", "did you mean 'search.trials'"),
        ("model: 3", "model: expected a mapping"),
        ("model: {n1: 0}", "model.n1: .* greater than or equal to 1"),
        ("train: {monitor: snr}", "unknown monitor 'snr'"),
        ("search: {space: {model.dept: [1]}}", "search: .* did you mean 'model.depth'"),
        ("search: {space: {model.n1: {low: 0, high: 2}}}", "search: model.n1"),
        ("search: {space: {model.n1: {low: 1, high: 2.5}}}", "integer"),
        ("search: {space: {model.gga: {low: 0, high: 1}}}", "not a number"),
        ("search: {space: {model: [{n1: 1}]}}", "is a section"),
        ("search: {objective: psq, space: {model.n1: [1]}}", "did you mean 'pesq'"),
        ("search: {space: {data.seed: [1, 2]}}", "would not be comparable"),
        ("search: {space: {model.n1: {choices: [1], when: {model.n1: 1}}}}", "form a cycle"),
        ("ablations: {t: {vary: {model.gaa: [true]}}}", "ablations.t.* did you mean 'model.gga'"),
        ("ablations: {t: {vary: {model.gga: [maybe]}}}", "valid boolean"),
        ("ablations: {t: {vary: {data.ratio_db: [[0, 0]]}}}", "would not be comparable"),
        ("ablations: {t: {vary: {evaluate.reference: [dry]}}}", "would not be comparable"),
        ("search: {overrides: {data.seed: 5}, space: {model.n1: [1]}}", "could see test clips"),
        ("search: {constraints: {params: 9}, space: {model.n1: [1, 2]}}", "no point of the space"),
        ("storage: gs://bucket/runs", "neither a directory nor an s3"),
    ],
)
def test_invalid_studies_are_rejected_at_planning(workspace, text, message):
    with pytest.raises(BadInput, match=message):
        workspace.write_study(text).build_plan()


def test_every_searched_batch_size_must_divide_among_workers(workspace):
    plan = workspace.write_study(
        "search: {space: {train.batch_size: {low: 2, high: 32}}}"
    ).build_plan()
    assert 3 in plan.builder.batch_sizes


@pytest.mark.parametrize(
    ("override", "same"),
    [
        ("search.trials=9", True),
        ("train.lr=0.5", True),
        ("evaluate.metrics=[stoi]", True),
        ("seeds=4", True),
        ("train.epochs=3", False),
        ("search.seed=7", False),
        ("search.objective=stoi", False),
        ("data.segment_seconds=1", False),
    ],
)
def test_search_id_depends_on_its_definition(workspace, override, same):
    workspace.write_study("search: {space: {train.lr: {low: 0.1, high: 1}}}")
    assert (workspace.build_plan().search.id == workspace.build_plan(override).search.id) == same


LAPTOP, SERVER = Cluster([NodeResources(2, 0, 2**35)]), Cluster([NodeResources(64, 8, 2**39)])
HEAD = NodeResources(4, 0, 2**35)
RACK = Cluster([HEAD, *[NodeResources(24, 4, 2**38)] * 3], is_fixed=False)


@pytest.mark.parametrize(
    ("requested", "machine", "batch", "trainings", "expected"),
    [
        ({}, LAPTOP, 4, 10, ResourceAllocation(2, 1, 1, 0)),
        ({}, LAPTOP, 4, 1, ResourceAllocation(1, 1, 2, 0)),
        ({}, Cluster([NodeResources(8, 0, 2**33)]), 4, 10, ResourceAllocation(2, 1, 4, 0)),
        ({"workers": 2}, LAPTOP, 4, 10, ResourceAllocation(1, 2, 1, 0)),
        ({}, SERVER, 24, 10, ResourceAllocation(1, 8, 8, 1)),
        ({}, SERVER, 4, 10, ResourceAllocation(2, 4, 8, 1)),
        ({"parallel": 4}, SERVER, 24, 10, ResourceAllocation(4, 2, 8, 1)),
        ({"gpus_per_worker": 0.5}, SERVER, 4, 99, ResourceAllocation(16, 1, 4, 0.5)),
        ({}, RACK, 24, 10, ResourceAllocation(3, 4, 6, 1)),
        ({"workers": 8}, RACK, 24, 10, ResourceAllocation(1, 8, 8, 1)),
        ({"gpus_per_worker": 0.25}, RACK, 4, 99, ResourceAllocation(48, 1, 1, 0.25)),
        (
            {"gpus_per_worker": 1, "workers": 4},
            Cluster([HEAD], False, True),
            4,
            9,
            ResourceAllocation(1, 4, 3, 1),
        ),
    ],
)
def test_allocate_resources(requested, machine, batch, trainings, expected):
    assert allocate_resources(Resources(**requested), machine, {batch}, trainings) == expected


@pytest.mark.parametrize(
    ("requested", "message"),
    [
        ({"workers": 4}, "has 2 cores"),
        ({"cpus_per_worker": 3}, "has 2 cores"),
        ({"gpus_per_worker": 1}, "and 0 GPUs"),
        ({"workers": 2}, "train.batch_size=3 must be divisible by resources.workers=2"),
    ],
)
def test_allocate_resources_rejects_unsatisfiable_request(requested, message):
    with pytest.raises(BadInput, match=message):
        allocate_resources(Resources(**requested), LAPTOP, {3, 4}, 10)


@pytest.mark.parametrize(
    ("resources", "machine", "training_count", "expected"),
    [
        ({}, NodeResources(16, 1, 2**37, 80 * 2**30), 12, ResourceAllocation(8, 1, 2, 0.125)),
        ({}, NodeResources(16, 1, 2**37, 80 * 2**30), 3, ResourceAllocation(2, 1, 8, 0.5)),
        ({}, NodeResources(16, 1, 2**37, 8 * 2**30), 12, ResourceAllocation(2, 1, 8, 0.5)),
        ({}, NodeResources(16, 1, 2**34, 80 * 2**30), 12, ResourceAllocation(4, 1, 4, 0.25)),
        ({}, NodeResources(3, 1, 2**37), 12, ResourceAllocation(1, 1, 3, 1)),
        ({}, NodeResources(64, 8, 2**39), 6, ResourceAllocation(6, 1, 8, 1)),
        ({"cpus_per_worker": 8}, NodeResources(16, 1, 2**37), 12, ResourceAllocation(2, 1, 8, 0.5)),
        ({"parallel": 1}, NodeResources(16, 1, 2**37), 12, ResourceAllocation(1, 1, 8, 1)),
        ({"gpus_per_worker": 1}, NodeResources(16, 1, 2**37), 12, ResourceAllocation(1, 1, 8, 1)),
    ],
)
def test_small_models_share_gpus(resources, machine, training_count, expected):
    cluster = Cluster([machine])
    shared = apply_gpu_sharing(Resources(**resources), cluster, training_count)
    assert allocate_resources(shared, cluster, {8}, training_count) == expected


@pytest.mark.parametrize(
    ("overrides", "expected_fraction"), [([], 0.25), (["train.batch_size=100000"], 1)]
)
def test_only_small_steps_share_a_gpu(workspace, overrides, expected_fraction):
    plan = workspace.write_study().build_plan("seeds=4", *overrides)
    assert (
        plan_resources(plan, Cluster([NodeResources(16, 1, 2**37)])).gpus_per_worker
        == expected_fraction
    )
