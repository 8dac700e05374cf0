import pytest

from avsweep.orchestrator.search.space import Dimension


@pytest.mark.parametrize(
    ("dimension", "values", "expected"),
    [
        (Dimension("a", None, 1e-4, 0.02, log=True), [1e-4, 0.01, 0.02, None], [1e-4, 0.02]),
        (Dimension("a", None, 1, 6, step=2, integer=True), [1, 3, 5], [1, 5]),
        (Dimension("a", None, 1, 2, step=1, integer=True), [1, 2], []),
        (Dimension("a", [1, 2, 3]), [1, 2, 3], []),
    ],
)
def test_bounds_are_the_ends_of_a_range_with_inner_values(dimension, values, expected):
    assert list(filter(dimension.is_bound, values)) == expected
