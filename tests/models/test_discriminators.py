import pytest
import torch

from avsweep.models.discriminators import DiscriminatorEnsemble, EnsembleSettings


def count_million_parameters(module):
    return sum(p.numel() for p in module.parameters()) / 1e6


def test_full_width_has_the_published_sizes():
    with torch.device("meta"):
        panel = DiscriminatorEnsemble(EnsembleSettings())
    assert count_million_parameters(panel.periods) == pytest.approx(41.1, abs=0.05)
    assert count_million_parameters(panel.bands) == pytest.approx(1.41, abs=0.005)


@pytest.mark.parametrize("length", [160, 2001])
def test_signals_in_batch_are_independent(length):
    panel, signals = (
        DiscriminatorEnsemble(EnsembleSettings(period_width=1, band_width=2)),
        torch.randn(3, length),
    )
    outputs = panel(signals)
    assert [len(output.features) for output in outputs] == [5] * 8
    for together, alone in zip(outputs, panel(signals[1:2]), strict=True):
        torch.testing.assert_close(together.scores[1:2], alone.scores)
