import pytest
import torch

from avsweep.trainables.losses.snr import compute_si_sdr, compute_si_snr, compute_snr

RATIOS = [compute_snr, compute_si_sdr, compute_si_snr]
PHASE = torch.arange(1600) * 2 * torch.pi / 160
TARGET, ORTHOGONAL = PHASE.sin(), PHASE.cos()
AT_20_DB = TARGET + 0.1 * ORTHOGONAL


@pytest.mark.parametrize("ratio", RATIOS)
def test_error_of_a_tenth_is_20_db(ratio):
    result = ratio(AT_20_DB.expand(3, 2, -1), TARGET.expand(3, 2, -1))
    torch.testing.assert_close(result, torch.full((3, 2), 20.0))


def test_ratios_have_expected_invariances():
    assert compute_snr(2 * TARGET, TARGET) == pytest.approx(0, abs=1e-4)
    assert compute_si_sdr(2 * AT_20_DB, TARGET) == pytest.approx(20, abs=1e-3)
    assert compute_si_sdr(AT_20_DB + 1, TARGET) < 0
    assert compute_si_snr(2 * AT_20_DB + 1, TARGET) == pytest.approx(20, abs=1e-3)


@pytest.mark.parametrize("ratio", RATIOS)
def test_cap_is_soft(ratio):
    assert ratio(TARGET, TARGET, max_db=30) == pytest.approx(30, abs=1e-3)
    assert ratio(AT_20_DB, TARGET, max_db=20) == pytest.approx(16.99, abs=1e-2)


@pytest.mark.parametrize("ratio", RATIOS)
@pytest.mark.parametrize("gains", [(0, 1), (1, 0), (0, 0), (1, 1)])
def test_silence_and_perfection_have_finite_gradients(ratio, gains):
    estimate = (gains[0] * TARGET).requires_grad_()
    value = ratio(estimate, gains[1] * TARGET)
    value.backward()
    assert value.isfinite() and estimate.grad.isfinite().all()


def test_silence_scores_below_a_poor_estimate():
    assert compute_si_snr(0 * TARGET, TARGET) < compute_si_snr(0.01 * TARGET + ORTHOGONAL, TARGET)


@pytest.mark.parametrize("ratio", RATIOS)
def test_ratios_ignore_autocast(ratio):
    estimate = AT_20_DB.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        value = ratio(estimate, TARGET)
    torch.testing.assert_close(value, ratio(estimate.float(), TARGET), atol=0, rtol=0)
