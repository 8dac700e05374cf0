"""Metrics on their way through a study."""

import numpy as np
import pandas as pd
import pytest

from avsweep.models import compilation
from avsweep.models.gaanet.network import GAANet
from avsweep.orchestrator.storage.stage_store import SCORES
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.datasets import EvaluationDataset
from avsweep.trainables.evaluation.evaluator import score_clips
from avsweep.trainables.evaluation.validator import validate_task
from avsweep.trainables.training.trainer import Trainer

SOURCE = """
from avsweep.trainables.metrics.own import metric

@metric(label="PESQ@16k (wb)", higher_is_better=False)
def roughness(estimate):
    return abs(estimate[1:] - estimate[:-1]).mean()
"""
OWN = "lab_metrics.sound:roughness"


@pytest.fixture
def workspace(workspace, monkeypatch):
    (workspace.root / "lab_metrics").mkdir()
    (workspace.root / "lab_metrics" / "sound.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(workspace.root)
    return workspace.write_study()


class PartlyReferenced(EvaluationDataset):
    """The odd scenes have no clean sources."""

    def __getitem__(self, index):
        example = super().__getitem__(index)
        blank = 0 * example.dry
        return example._replace(reverberant=blank, dry=blank) if index % 2 else example

    def describe_scene(self, number):
        self.described = [*getattr(self, "described", []), number]
        return super().describe_scene(number) | {"referenced": not number % 2}


def test_user_metric_selects_checkpoint_and_scores_test(workspace):
    changes = [f"evaluate.metrics=['{OWN}']", f"train.monitor={OWN}", "train.epochs=3"]
    plan = workspace.compute_stages(*changes)
    store, replicate = plan.builder.store, plan.baseline.replicates[0]
    curve = [row[OWN] for row in store.read_history(replicate.chain[0])]
    assert len(set(curve)) == 3
    assert store.read_result(replicate.chain[0])["best_epoch"] == 1 + np.argmin(curve)
    scores = pd.read_parquet(store.get_uri(replicate.test, SCORES))
    assert store.read_result(replicate.test)["means"][0][OWN] == scores[OWN].mean() > 0


def test_scenes_without_reference_get_reference_free_metrics(workspace):
    builder = workspace.build_plan().builder
    mixtures = PartlyReferenced(builder.get_index(builder.base), builder.base.data, "test")
    scored = score_clips(
        lambda mixture, lips: mixture[:, None].expand(-1, 2, -1),
        [lambda x: x, lambda x: 1000 * x],
        mixtures,
        metrics=["si_snri", OWN],
        reference="reverberant",
        wrong_lips=True,
        dist_context=DistributedContext(),
    )
    rows = pd.DataFrame(scored)
    assert rows.referenced.equals(rows.mixture % 2 == 0)
    assert rows.si_snri.notna().equals(rows.referenced)
    assert rows.si_snri_wrong_lips.notna().equals(rows.referenced)
    quiet, loud = (rows[rows.point == point][OWN].tolist() for point in (0, 1))
    assert loud == pytest.approx(quiet)
    assert sorted(mixtures.described) == list(range(len(mixtures)))


def test_validation_uses_unreferenced_scenes_only_for_reference_free_monitor(workspace):
    builder = workspace.build_plan(f"train.monitor={OWN}").builder
    config, index = builder.base, builder.get_index(builder.base)
    task = Trainer(config.trainings[0], None, index, config.data, 0, DistributedContext()).task

    def run_validation(kind, count):
        data = config.data.model_copy(update={"validation_mixtures": count})
        return validate_task(task, kind(index, data, "validation"), DistributedContext())

    expected = run_validation(EvaluationDataset, 1) | {
        OWN: run_validation(EvaluationDataset, 2)[OWN]
    }
    assert run_validation(PartlyReferenced, 2) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("setting", "compiled"), [("null", 0), ("true", 1)])
def test_scoring_compiles_as_training_does(workspace, monkeypatch, setting, compiled):
    workspace.write_study().compute_stages()
    calls = []
    monkeypatch.setattr(compilation, "_has_compiler", lambda device: True)
    monkeypatch.setattr(GAANet, "set_compiled", lambda self, compiled: calls.append(self))
    workspace.compute_stages(f"train.compile={setting}", "evaluate.metrics=[si_snri, si_sdr]")
    assert len(calls) == compiled
