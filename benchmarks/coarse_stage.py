"""Trains CF-AVSS's small coarse stage, and checks on validation that it follows the videos."""

import torch
from command import create_scratch_study, time_command

from avsweep.orchestrator.stages.builder import StageBuilder
from avsweep.orchestrator.storage.stage_store import WEIGHTS
from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.search_spaces.loader import load_study
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.datasets import EvaluationDataset
from avsweep.trainables.dataloading.loader import load_evaluation_batches
from avsweep.trainables.losses.snr import compute_si_sdr
from avsweep.trainables.recipe import build_chain

STUDY = """
recipe: cfavss
preset: small
data: {path: synthetic, split_by: utterance, validation_mixtures: 100}
fusion: {alpha: 0}
"""


@torch.no_grad()
def measure_gain(builder: StageBuilder) -> tuple[float, float]:
    """Return the SI-SDR gain against the stage's target, and the fraction of mixtures that swap."""
    config = builder.base
    (stage,) = builder.build_training_stages(config, [{}], 0, "")
    model = build_chain(config.trainings)
    model.load_state_dict(torch.load(builder.store.get_uri(stage, WEIGHTS)))
    gains, swaps = [], []
    mixtures = EvaluationDataset(builder.get_index(config), config.data, "validation")
    for _, batch in load_evaluation_batches(mixtures, DistributedContext()):
        target = batch.reverberant + batch.noise[:, None]
        straight, crossed = (model(batch.mixture, v) for v in (batch.lips, batch.lips.flip(1)))
        gains.append(
            compute_si_sdr(straight, target) - compute_si_sdr(batch.mixture[:, None], target)
        )
        # A symmetric model swaps by design, so both orders must also match the right speakers.
        orders = [(straight, target), (crossed, target.flip(1))]
        matches = [
            compute_si_sdr(e, t).sum(1) > compute_si_sdr(e, t.flip(1)).sum(1) for e, t in orders
        ]
        swaps.append(matches[0] & matches[1])
    return torch.cat(gains).mean().item(), torch.cat(swaps).float().mean().item()


def main() -> None:
    with create_scratch_study(STUDY, __doc__) as (file, overrides, work_directory):
        seconds = time_command("run", file, *overrides, "--dir", work_directory)
        gain, swapped = measure_gain(
            StageBuilder(load_study(file, overrides), WorkDirectory(work_directory), None)
        )
    print(f"{seconds:.0f} s; SI-SDR gain {gain:.2f} dB; outputs follow the videos on {swapped:.0%}")


if __name__ == "__main__":
    main()
