"""Shows how each training of the `paper` presets is fitted into a 24 GB GPU.

    python benchmarks/memory.py

It counts the bytes that a forward pass keeps for the backward pass, in eager fp32, on one second of
one clip, and scales them to the preset's clips. A GPU's LSTMs and convolutions keep other amounts
than a CPU's, so it uses a GPU where there is one.
"""

import torch

from avsweep.models.compilation import set_activation_checkpointing
from avsweep.models.constants import FRAME_RATE, LIP_PIXELS, SAMPLE_RATE
from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.data.batch import Batch
from avsweep.trainables.recipe import build_chain
from avsweep.trainables.training.activation_memory import (
    GPU_MEMORY_FRACTION,
    measure_saved_bytes,
    select_micro_batch_size,
    split_batch,
)

BUDGET = GPU_MEMORY_FRACTION * 24e9


def make_batch(count: int) -> Batch:
    voices = torch.randn(count, 2, SAMPLE_RATE)
    lips = torch.randint(256, (count, 2, FRAME_RATE, LIP_PIXELS, LIP_PIXELS), dtype=torch.uint8)
    return Batch(voices.sum(1), lips, voices, voices, torch.zeros(count, SAMPLE_RATE))


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for recipe in ("gaanet", "cfavss"):
        config = Configuration.from_preset(recipe, "paper", {"data.path": "synthetic"})
        seconds = config.data.segment_seconds
        for index, training in enumerate(config.trainings):
            settings, earlier = training.settings, config.trainings[:index]
            model = training.task.build_model(settings, build_chain(earlier) if earlier else None)
            task = training.task(settings, model).to(device)
            batch = make_batch(settings.train.batch_size).to(device)
            clips = select_micro_batch_size(task, batch, settings.train, BUDGET / seconds)
            gigabytes = []
            for recompute in (False, True):
                set_activation_checkpointing(task, recompute)
                gigabytes.append(
                    measure_saved_bytes(task, split_batch(batch, 1)[0]) * seconds / 1e9
                )
            print(
                f"{recipe} {training.kind}: a clip of {seconds:g} s keeps {gigabytes[0]:.1f} GB, "
                f"or {gigabytes[1]:.1f} GB with recomputation. {BUDGET / 1e9:.1f} GB hold "
                f"{clips} of the batch's {len(batch.mixture)} at a time"
                + (", with recomputation." if gigabytes[0] * 1e9 > BUDGET else ".")
            )


if __name__ == "__main__":
    main()
