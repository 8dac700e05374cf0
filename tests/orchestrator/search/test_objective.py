import math

import pytest

from avsweep.orchestrator.search.objective import Objective
from avsweep.search_spaces.errors import BadInput

POINTS = [{"si_snri": 10, "cer": 0.5}, {"si_snri": 9, "cer": 0.2}, {"si_snri": 2, "cer": 0.1}]


@pytest.mark.parametrize("sign", [1, -1])
def test_metric_where_lower_is_better_is_subtracted_whatever_its_sign(sign):
    alone, mixed = Objective([{"cer": sign}]), Objective([{"si_snri": 1, "cer": 10 * sign}])
    assert (alone.labels, mixed.labels) == (["−CER"], ["SI-SNRi − 10 × CER"])
    assert (alone.compute_values(POINTS[0]), mixed.compute_values(POINTS[0])) == ([-0.5], [5])
    assert (alone.select_best_point([POINTS]), mixed.select_best_point([POINTS])) == (2, 1)
    assert alone.get_pruning_weights({"cer"}, losses_differ=False) == {"cer": -1}
    assert mixed.get_pruning_weights({"loss"}, losses_differ=True) == {"si_snri": 1}


def test_other_weights_keep_their_signs():
    objective = Objective([{"si_snri": 1, "pesq": 4}, {"si_snri": -2}])
    assert objective.compute_values({"si_snri": 10, "pesq": 2}) == [18, -20]
    assert objective.labels == ["SI-SNRi + 4 × PESQ-WB", "−2 × SI-SNRi"]


def test_point_without_a_score_is_never_the_best():
    assert Objective([{"cer": 1}]).select_best_point([[{"cer": math.nan}, *POINTS]]) == 3


def test_unknown_metric_is_rejected():
    with pytest.raises(BadInput, match="did you mean 'cer'"):
        Objective([{"wer": 1}])
