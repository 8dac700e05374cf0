import math

import pytest
import torch

from avsweep.trainables import log_scalar
from avsweep.trainables.common.scalars import record_scalars
from avsweep.trainables.losses.permutation import match_speakers
from avsweep.trainables.losses.snr import compute_si_snr
from avsweep.trainables.losses.weighted import LossSettings, WeightedLoss

ESTIMATE, REFERENCE = torch.randn(2, 3, 4000, generator=torch.Generator().manual_seed(0))


def compute_loss(estimate=ESTIMATE, reference=REFERENCE, **settings):
    return WeightedLoss(LossSettings(**settings))(estimate, reference)


def test_terms_replace_kind_and_are_logged_without_their_weights():
    with record_scalars() as scalars:
        loss = compute_loss(kind="snr", terms={"si_snr": 2, "l1": 0.5, "mrstft": 0})
    si_snr, l1 = -compute_si_snr(ESTIMATE, REFERENCE).mean(), (ESTIMATE - REFERENCE).abs().mean()
    torch.testing.assert_close(loss, 2 * si_snr + 0.5 * l1)
    torch.testing.assert_close(dict(scalars), {"loss/l1": l1, "loss/si_snr": si_snr})


def test_multi_resolution_loss_of_a_scaled_copy_has_a_closed_form():
    assert compute_loss(3 * REFERENCE, kind="mrstft").item() == pytest.approx(2 + math.log(3), 1e-4)
    losses = {compute_loss(kind="mrstft", args={"fft_sizes": [n]}).item() for n in (64, 128)}
    assert len(losses) == 2


@pytest.mark.parametrize("kind", ["l1", "mrstft"])
@pytest.mark.parametrize("reference", [REFERENCE, 0 * REFERENCE])
def test_silence_has_a_finite_gradient(kind, reference):
    estimate = torch.zeros_like(reference, requires_grad=True)
    compute_loss(estimate, reference, kind=kind).backward()
    assert estimate.grad.isfinite().all()


@pytest.mark.parametrize("kind", ["torch.nn:HuberLoss", "torch.nn.functional:huber_loss"])
def test_class_and_function_get_their_arguments(kind):
    expected = torch.nn.functional.huber_loss(ESTIMATE, REFERENCE, delta=0.1)
    assert compute_loss(kind=kind, args={"delta": 0.1}) == expected


def test_speakers_are_matched_for_each_mixture():
    references = torch.randn(3, 2, 500)
    estimates = torch.stack([references[0], references[1].flip(0), references[2]])
    assert match_speakers(estimates, references).equal(references)
    levels = torch.stack([2 * estimates, estimates])
    assert match_speakers(levels, references).equal(torch.stack([2 * references, references]))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("gain", torch.ones(2), r"shape \(2,\)"), ("gain", "1", "got '1'"), ("loss", 1, "other than")],
)
def test_invalid_scalar_is_rejected_also_between_logged_steps(name, value, message):
    with pytest.raises(ValueError, match=message):
        log_scalar(name, value)
