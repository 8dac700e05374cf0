import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageCallback, StageRunner, StopRequested
from avsweep.orchestrator.stages.builder import DataIndexCache
from avsweep.orchestrator.stages.source_hashing import hash_sources
from avsweep.orchestrator.storage.stage_store import CHECKPOINT, SCORES, WEIGHTS
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.datasets import EvaluationDataset
from avsweep.trainables.data.synthetic import get_synthetic_corpus
from avsweep.trainables.evaluation.evaluator import score_clips


def test_training_resumed_by_another_runner_matches_uninterrupted(create_workspace):
    weights = []
    for turns in ([(0, None)], [(0, 1), (1, 2), (0, 3), (0, None)]):
        plan = create_workspace().write_study("train: {epochs: 4, lr: 0.01}").build_plan()
        store, stage = plan.builder.store, plan.list_stages()[0]
        runners = [StageRunner(store, plan.builder.indexes, DistributedContext()) for _ in range(2)]
        for runner, epoch in turns:
            assert not store.is_done(stage)
            runners[runner].run(StageRequest(stage, epoch))
        assert [row["epoch"] for row in store.read_history(stage)] == [1, 2, 3, 4]
        weights.append(torch.load(store.get_uri(stage, WEIGHTS)))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_degradations_are_scored_on_same_clips(workspace):
    plan = workspace.write_study().compute_stages("evaluate.conditions=[no_video]")
    test = plan.baseline.replicates[0].test
    scores = pd.read_parquet(plan.builder.store.get_uri(test, SCORES))
    clean, blind = (scores[scores.condition == name] for name in ("clean", "no_video"))
    assert clean.ratio_db.tolist() == blind.ratio_db.tolist()
    assert clean.si_snri.tolist() != blind.si_snri.tolist()
    assert plan.builder.store.read_result(test)["means"][0]["si_snri"] == clean.si_snri.mean()


@pytest.mark.parametrize("reads_lips", [True, False])
def test_wrong_lips_control_detects_use_of_video(workspace, reads_lips):
    builder = workspace.write_study().build_plan().builder
    mixtures = EvaluationDataset(builder.get_index(builder.base), builder.base.data, "test")
    examples = [mixtures[number] for number in range(len(mixtures))]

    def separate_perfectly(mixture, lips):
        outputs = []
        for audible, seen in zip(mixture, lips, strict=True):
            example = next(e for e in examples if e.mixture.equal(audible))
            swapped = reads_lips and not example.lips.equal(seen)
            outputs.append(example.reverberant.flip(0) if swapped else example.reverberant)
        return torch.stack(outputs) + 0.01 * mixture[:, None]

    options = {
        "metrics": ["si_snri"],
        "reference": "dry",
        "wrong_lips": True,
        "dist_context": DistributedContext(),
    }
    scores = pd.DataFrame(score_clips(separate_perfectly, [lambda x: x], mixtures, **options))
    assert scores.si_snri.min() > 30
    if reads_lips:
        assert scores.si_snri_wrong_lips.max() < 0
    else:
        np.testing.assert_array_equal(scores.si_snri_wrong_lips, scores.si_snri)


def test_source_hashes_ignore_comments_and_formatting(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    texts = {
        "plain": "def f(x):\n    return x + 1\n",
        "dressed": '"""Doc."""\ndef f( x ):\n  "Doc."\n  return (x+1)  # why\n',
        "edited": "def f(x):\n    return x + 2\n",
        "importer": "import json, numpy\ndef g():\n    from edited import f\n",
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.py").write_text(text)
    hashes = hash_sources(["plain", "dressed", "importer"])
    assert hashes.keys() == texts.keys()
    assert hashes["plain"] == hashes["dressed"] != hashes["edited"]


class StopsAt(StageCallback):
    def __init__(self, epoch):
        self.epoch, self.now = epoch, 0

    def on_step(self, epoch):
        self.now = epoch

    def should_stop(self):
        return self.now >= self.epoch


def load_training(plan, *callbacks):
    store, stage = plan.builder.store, plan.list_stages()[0]
    for callback in callbacks:
        with pytest.raises(StopRequested):
            StageRunner(store, plan.builder.indexes, DistributedContext()).run(
                StageRequest(stage), callback
            )
    StageRunner(store, plan.builder.indexes, DistributedContext()).run(StageRequest(stage))
    return store.read_history(stage), torch.load(store.get_uri(stage, CHECKPOINT))["task"]


def assert_same_training(first, second):
    for rows in zip(first[0], second[0], strict=True):
        assert rows[0] | {"seconds": 0} == rows[1] | {"seconds": 0}
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)


def test_training_stopped_within_epoch_matches_uninterrupted(create_workspace):
    study = "train: {epochs: 3, steps_per_epoch: 4, schedule: cosine}\nmodel: {dropout: 0.3}"
    stopped = load_training(
        create_workspace().write_study(study).build_plan(), *map(StopsAt, [0.25, 1.5, 2, 3])
    )
    assert_same_training(stopped, load_training(create_workspace().write_study(study).build_plan()))


@pytest.mark.parametrize(("schedule", "goes_on"), [("plateau", True), ("cosine", False)])
def test_more_epochs_resume_unless_schedule_depends_on_them(create_workspace, schedule, goes_on):
    study = f"train: {{epochs: 4, lr: 0.3, schedule: {schedule}, plateau_patience: 1}}"
    workspace = create_workspace().write_study(study)
    short, _ = load_training(workspace.build_plan("train.epochs=2"))
    extended = load_training(workspace.build_plan())
    assert (extended[0][:2] == short) == goes_on  # down to the seconds that they took
    assert_same_training(
        extended, load_training(create_workspace().write_study(study).build_plan())
    )


def test_node_with_different_data_does_not_train(workspace, synthetic_cache):
    corpus = shutil.copytree(get_synthetic_corpus(synthetic_cache), workspace.root / "corpus")
    plan = workspace.write_study().build_plan(f"data.path={corpus}")
    clip = plan.builder.get_index(plan.builder.base).splits["train"].clips[0]
    samples, rate = soundfile.read(clip.audio.path)
    soundfile.write(clip.audio.path, samples[::-1], rate)
    runner = StageRunner(
        plan.builder.store, DataIndexCache(workspace.root / "node"), DistributedContext()
    )
    with pytest.raises(RuntimeError, match="data fingerprint mismatch"):
        runner.run(StageRequest(plan.list_stages()[0]))
