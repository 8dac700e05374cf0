import sys

import numpy as np
import pytest

from avsweep.orchestrator import load_model
from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageRunner
from avsweep.orchestrator.stages.source_hashing import hash_checkout_sources
from avsweep.orchestrator.storage.stage_store import WEIGHTS
from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.common.distributed import DistributedContext

NETWORK = """
from torch import nn
from .constants import SHAPE

class Network(nn.Module):
    def __init__(self, taps, options):
        super().__init__()
        self.filter = nn.Conv1d(1, 1, 2 * taps + 1, padding=taps, bias=options["bias"])

    def forward(self, mixture, video):
        from shared_name.constants import SHAPE as imported_late
        assert SHAPE is imported_late and video.is_floating_point()
        assert [size for size, expected in zip(video.shape, SHAPE, strict=True) if expected] == [
            size for size in SHAPE if size
        ], video.shape
        return self.filter(mixture[:, None]) + 0.01 * video.mean(), "auxiliary"
"""
STUDY = """
model:
  checkout: features
  network: shared_name.network:Network
  arguments: {taps: 2, options: {bias: false}}
ablations:
  t:
    arms:
      pixels: {model.checkout: pixels, model.video_axes: [batch, channel, frame, height, width]}
      wider: {model.arguments.taps: 3}
"""


@pytest.fixture
def study(workspace):
    for name, shape in {"features": (0, 4, 0), "pixels": (0, 1, 0, 88, 88)}.items():
        (package := workspace.root / name / "shared_name").mkdir(parents=True)
        (package / "network.py").write_text(NETWORK)
        (package / "constants.py").write_text(f"SHAPE = {shape}")
    return workspace.write_study(STUDY, "external")


def edit_file(path, text):
    path.write_text(path.read_text() + text)
    hash_checkout_sources.cache_clear()


def test_checkouts_with_one_package_name_train_in_one_study_and_load(study):
    files = set(study.root.glob("[fp]*/**/*"))
    plan = study.compute_stages()
    tests = [row.variant.replicates[0].test for row in plan.tables[0].rows]
    assert len({test.id for test in tests}) == 3 and all(map(plan.builder.store.is_done, tests))
    assert "shared_name" not in sys.modules and set(study.root.glob("[fp]*/**/*")) == files

    weights = plan.builder.store.get_uri(tests[1].upstream[0], WEIGHTS)
    with pytest.raises(BadInput, match=r"set model\.checkout"):
        load_model(weights)
    load_model(weights, settings={"model.checkout": study.root / "pixels"}).save(
        study.root / "m.pt"
    )
    lips = np.zeros((25, 96, 96), np.uint8)
    assert load_model(study.root / "m.pt").separate(np.ones(16_000), [lips]).shape == (1, 16_000)


def test_only_the_imported_code_identifies_a_checkout(study):
    def get_training():
        return study.build_plan("ablations=null").baseline.replicates[0].chain[0]

    study.compute_stages("ablations=null").builder.fingerprints.save()
    training, checkout = get_training(), study.root / "features"
    (checkout / "train.py").write_text("print 'not imported'")
    edit_file(checkout / "shared_name" / "constants.py", "  # a comment\n")
    assert get_training().id == training.id
    edit_file(checkout / "shared_name" / "constants.py", "OTHER = 1")
    with pytest.raises(BadInput, match=r"has changed .*shared_name/constants\.py"):
        get_training()


def test_worker_refuses_a_checkout_that_was_edited_after_planning(study):
    plan = study.build_plan("ablations=null")
    edit_file(study.root / "features" / "shared_name" / "network.py", "OTHER = 1")
    runner = StageRunner(plan.builder.store, plan.builder.indexes, DistributedContext())
    with pytest.raises(RuntimeError, match="was edited while the study ran"):
        runner.run(StageRequest(plan.baseline.replicates[0].chain[0]))


def test_range_of_an_argument_has_the_type_of_its_value(study):
    plan = study.build_plan("search.space={model.arguments.taps: {low: 1, high: 3}}")
    assert repr(plan.search.space.dimensions[0].list_values(5)) == "[1, 2, 3]"
    with pytest.raises(BadInput, match="also set it in the study"):
        study.build_plan("search.space={model.arguments.other: {low: 1, high: 3}}")


@pytest.mark.parametrize(
    ("code", "override", "message"),
    [
        (
            "\nimport absent",
            "seeds=1",
            r"(?s)imported:\nTraceback.*constants\.py\", line 2.*'absent'",
        ),
        ("\nif", "seeds=1", r"(?s)cannot be imported.*constants\.py.*SyntaxError"),
        ("\nraise SystemExit(2)", "seeds=1", "(?s)cannot be imported.*SystemExit"),
        ("", "model.arguments.depth=1", "(?s)built from model.arguments.*'depth'"),
        ("", "model.video_axes=[batch, frame, feature]", r"(?s)does not run.*network\.py\", line"),
        ("", "model.video_axes=[batch, time]", r"video_axes: expected \[batch, frame, feature\]"),
        ("", "model.checkout=/absent", "/absent is not a directory"),
    ],
)
def test_unusable_checkout_is_rejected_with_its_traceback(study, code, override, message):
    edit_file(study.root / "features" / "shared_name" / "constants.py", code)
    with pytest.raises(BadInput, match=message):
        study.build_plan("ablations=null", override)
