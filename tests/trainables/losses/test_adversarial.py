import pytest
import torch
from torch import nn

from avsweep.models.discriminators import DiscriminatorOutput
from avsweep.trainables.losses.adversarial import compute_adversarial_losses


class Gains(nn.Module):
    """Two discriminators: the features are the signal times a gain, the scores twice that."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.tensor([1.0, 0.5]))

    def forward(self, signal):
        return [DiscriminatorOutput(2 * gain * signal, [gain * signal]) for gain in self.gains]


def test_losses_match_manual_calculation():
    losses = compute_adversarial_losses(
        Gains(), torch.tensor([[0.0, 2.0]]), torch.tensor([[1.0, -1.0]])
    )
    # The estimate scores (0, 4) and (0, 2); the target (2, -2) and (1, -1).
    assert losses.adversarial.item() == pytest.approx((1 + 9) / 2 + (1 + 1) / 2)
    assert losses.feature_matching.item() == pytest.approx((1 + 3) / 2 + (0.5 + 1.5) / 2)
    assert losses.discriminator.item() == pytest.approx((1 + 9 + 16) / 2 + (0 + 4 + 4) / 2)
