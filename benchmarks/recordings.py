"""Inputs for `avsweep separate`: a GAANet with random weights, and a recording of any length."""

from itertools import cycle, islice
from pathlib import Path


def write_model(path: Path, preset: str) -> None:
    import torch

    from avsweep.orchestrator.inference.model import ModelSpec, StageSpec, TrainedModel
    from avsweep.orchestrator.stages.config import Configuration
    from avsweep.trainables.recipe import build_chain

    (training,) = Configuration.from_preset("gaanet", preset, {"data.path": "synthetic"}).trainings
    task = training.task.get_id()
    link = StageSpec(kind="train", task=task, settings=training.settings.model_dump(mode="json"))
    spec, weights = ModelSpec(recipe="gaanet", chain=[link]), build_chain([training])
    TrainedModel(spec, weights.state_dict(), "", torch.device("cpu")).save(path)


def write_recording(directory: Path, seconds: int, face: Path | None) -> None:
    """`SECONDS.wav` and `SECONDS.mp4`, which shows a mouth clip or else `face`, in a loop."""
    import av
    import numpy as np
    import soundfile

    from avsweep.trainables.media.video_stream import iter_gray_frames

    rng = np.random.default_rng(0)
    blocks = np.kron(rng.integers(256, size=(75, 12, 12), dtype=np.uint8), np.ones((8, 8), "u1"))
    gray_levels = [frame.pixels for frame in iter_gray_frames(face)] if face else list(blocks)
    soundfile.write(directory / f"{seconds}.wav", 0.1 * rng.normal(size=seconds * 44100), 44100)
    with av.open(directory / f"{seconds}.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = gray_levels[0].shape
        for gray in islice(cycle(gray_levels), seconds * 25):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(gray, "gray")))
        container.mux(stream.encode())
