import math
import sys

import numpy as np
import pytest

from avsweep.search_spaces.errors import BadInput
from avsweep.search_spaces.validation import validate_model
from avsweep.trainables.evaluation.settings import EvaluateSettings
from avsweep.trainables.metrics.base import Target
from avsweep.trainables.metrics.own import list_metric_modules
from avsweep.trainables.metrics.registry import METRICS, Scorer

SOURCE = '''
import numpy as np
from avsweep.trainables.metrics.own import metric

def loudness(estimate, rate=16000):
    """The root
    mean square.

    Not for the report.
    """
    return estimate.std()

@metric(label="Error (L1)", higher_is_better=False, floor=9, model="ruler-v2")
def error(reference, estimate):
    reference -= estimate
    return np.abs(reference).mean()

def typed(estimate: OnlyForTheChecker) -> float: return len(estimate)
def letters(estimate, text): return len(text)
def declines(estimate): return None
def wordy(estimate): return "good"
def positional(ref, est): return 0
def greedy(estimate, video): return 0

@metric(lable="x")
def misspelt(estimate): return 0
'''
SPEECH, OTHER = np.random.default_rng(0).normal(0, 0.1, (2, 16000))
MIXTURE = SPEECH + OTHER


@pytest.fixture(scope="module", autouse=True)
def mine(tmp_path_factory):
    directory = tmp_path_factory.mktemp("own")
    (directory / "mine").mkdir()
    (directory / "mine" / "m.py").write_text(SOURCE)
    sys.path.append(str(directory))
    yield
    sys.path.remove(str(directory))


def compute_score(name, estimate, reference=SPEECH, **options):
    name = f"mine.m:{name}"
    return Scorer(reference, MIXTURE, **options).score_estimate(estimate, [name])[name]


def test_function_is_a_metric_like_any_other():
    names = ["mine.m:loudness", "pesq", "mine.m:error"]
    assert all(name in METRICS for name in names)
    assert list_metric_modules(names) == ["mine.m"]
    plain, _, described = EvaluateSettings(metrics=names).describe_metrics()
    assert (plain["label"], plain["higher_is_better"]) == ("loudness", True)
    assert plain["definition"] == "The root mean square. Computed by mine.m:loudness."
    assert described.items() >= {"label": "Error (L1)", "model": "ruler-v2"}.items()


@pytest.mark.parametrize("gain", [1e-20, -1, 1e20])
def test_estimate_is_scaled_to_its_mixture_level(gain):
    assert compute_score("loudness", gain * SPEECH) == pytest.approx(0.1, rel=0.03)
    assert compute_score("error", gain * SPEECH) < 0.003


def test_uncorrelated_estimate_keeps_min_level():
    unrelated = np.sin(np.arange(16000))
    assert compute_score("loudness", unrelated) == pytest.approx(MIXTURE.std() / 10, rel=0.01)
    assert compute_score("loudness", 30 * SPEECH, keep_level=True) == pytest.approx(3, rel=0.03)


def test_function_may_change_its_arguments():
    scorer = Scorer(SPEECH, MIXTURE)
    assert scorer.score_estimate(OTHER, ["mine.m:error"]) == scorer.score_estimate(
        OTHER, ["mine.m:error"]
    )


def test_clip_without_required_input_has_no_score():
    assert math.isnan(compute_score("error", SPEECH, reference=None))
    assert math.isnan(compute_score("letters", SPEECH))
    assert math.isnan(compute_score("declines", SPEECH))
    assert compute_score("letters", SPEECH, reference=None, target=Target(text="four")) == 4


@pytest.mark.parametrize("broken", [0 * SPEECH, math.nan * SPEECH])
def test_silent_estimate_is_never_omitted(broken):
    assert (compute_score("error", broken), compute_score("loudness", broken)) == (9, 0)
    with pytest.raises(BadInput, match="floor="):
        compute_score("declines", broken)


def test_result_must_be_a_number():
    with pytest.raises(BadInput, match="wordy returned 'good'"):
        compute_score("wordy", SPEECH)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent.m:f", "No module named 'absent'"),
        ("mine.m:absent", "no attribute 'absent'"),
        ("mine.m:positional", "function of `estimate`"),
        ("mine.m:greedy", "'video'"),
        ("mine.m:np", "function of `estimate`"),
        ("mine.m:misspelt", "did you mean 'label'"),
        ("mine.m.loudness", "module:function"),
        ("dnsmos", "did you mean 'dnsmos_"),
    ],
)
def test_invalid_name_is_rejected(name, cause):
    with pytest.raises(BadInput, match=cause):
        validate_model(EvaluateSettings, {"metrics": [name]})


def test_annotation_may_name_what_only_a_type_checker_imports():
    assert compute_score("typed", MIXTURE) == len(MIXTURE)
