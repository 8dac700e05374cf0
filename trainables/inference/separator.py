"""Chunked inference: maps a mixture and lips to one voice for each face."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models.constants import FRAME_RATE, LIP_PIXELS, SAMPLE_RATE
from ...search_spaces.errors import BadInput, prefix_errors
from ..data.simulation.mixer import SPEECH_RMS
from ..data.simulation.scene import VISIBLE_SPEAKERS
from ..media.decoding import MOUTH_PIXELS
from .chunking import Chunk, GainEstimator, overlap_add, split_into_chunks
from .constants import DEFAULT_CHUNK_SECONDS
from .input_streams import check_lengths_match
from .output_check import compile_for_inference

_TRAINING_RMS = SPEECH_RMS * VISIBLE_SPEAKERS**0.5


class Separator:
    """Runs `network` on recordings of any length."""

    def __init__(
        self,
        network: nn.Module,
        postprocess: Callable[[Any], Tensor],
        speakers_per_pass: int,
        lip_features: int | None,
        device: torch.device,
    ) -> None:
        """`lip_features` is the width of precomputed features, or None for pixels."""
        self.device = device
        self.network = network.to(self.device).eval()
        self.lip_features = lip_features
        self._postprocess, self._speakers_per_pass = postprocess, speakers_per_pass
        self._expected_samples = 0.0

    def prepare_for_duration(self, seconds: float, faces: int) -> None:
        """Add to the expected workload, and compile the network once that is large enough."""
        self._expected_samples += seconds * SAMPLE_RATE * faces
        compile_for_inference(self.network, self._expected_samples, self.device)

    def separate(
        self,
        mixture: np.ndarray,
        lips: np.ndarray | Sequence[np.ndarray],
        chunk_seconds: float = DEFAULT_CHUNK_SECONDS,
    ) -> np.ndarray:
        """Separate the voices of one or two faces.

        Args:
            mixture: Float samples (time,) at 16 kHz.
            lips: For each face, grayscale uint8 (frame, 96, 96) or its central 88x88, at 25 fps; or
                precomputed features (frame, feature).
            chunk_seconds: The length of audio in one forward pass.

        Returns:
            The voices (face, time), or (time,) if `lips` has no face axis.
        """
        mixture = np.asarray(mixture)
        if mixture.ndim != 1 or mixture.dtype.kind != "f" or not mixture.size:
            raise BadInput(
                f"expected a float mixture of shape (time,), got {mixture.dtype} {mixture.shape}"
            )
        if not np.isfinite(mixture).all():
            raise BadInput("the mixture contains samples that are not finite")
        is_single = len(lips) > 0 and np.ndim(lips[0]) == (1 if self.lip_features else 2)
        faces = [np.asarray(face) for face in ([lips] if is_single else lips)]
        with prefix_errors("lips"):
            for face in faces:
                self.validate_lips(face)
                check_lengths_match(len(face) / FRAME_RATE, len(mixture) / SAMPLE_RATE)
        self.prepare_for_duration(len(mixture) / SAMPLE_RATE, len(faces))
        blocks = self.separate_stream(
            [mixture.astype(np.float32)], [[f] for f in faces], chunk_seconds
        )
        voices = np.hstack(list(blocks))
        return voices[0] if is_single else voices

    def validate_lips(self, lips: np.ndarray) -> None:
        if self.lip_features:
            expected = f"precomputed features of shape (frame, {self.lip_features})"
            is_valid = lips.shape[1:] == (self.lip_features,)
        else:
            expected = f"grayscale uint8 mouths of shape (frame, {MOUTH_PIXELS}, {MOUTH_PIXELS})"
            sizes = [(side, side) for side in (MOUTH_PIXELS, LIP_PIXELS)]
            is_valid = lips.dtype == np.uint8 and lips.shape[1:] in sizes
        if not (is_valid and len(lips)):
            shape = ", ".join(["frame", *map(str, lips.shape[1:])])
            raise BadInput(f"expected {expected}, got {lips.dtype} of shape ({shape})")

    def separate_stream(
        self,
        mixture: Iterable[np.ndarray],
        lips: Sequence[Iterable[np.ndarray]],
        chunk_seconds: float,
        scratch: Path | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield output blocks (face, time).

        Estimates are buffered in `scratch` until their gain is known.
        """
        if not 1 <= len(lips) <= VISIBLE_SPEAKERS:
            raise BadInput(f"expected one or two faces, got {len(lips)}")
        gain_estimator = GainEstimator()
        with tempfile.TemporaryFile(dir=scratch) as buffer:
            for chunk in split_into_chunks(
                mixture, [map(self._to_model_input, face) for face in lips], chunk_seconds
            ):
                estimate = self._separate_chunk(chunk)
                gain_estimator.add_chunk(estimate, chunk.mixture[: chunk.length])
                np.save(buffer, estimate)
            buffer.seek(0)
            yield from overlap_add(
                np.load(buffer) * gains[:, None] for gains in gain_estimator.compute_gains()
            )

    def _to_model_input(self, lips: np.ndarray) -> np.ndarray:
        if self.lip_features:
            return lips.astype(np.float32, copy=False)
        margin = (lips.shape[1] - LIP_PIXELS) // 2
        return lips[:, margin : margin + LIP_PIXELS, margin : margin + LIP_PIXELS]

    @torch.no_grad()
    def _separate_chunk(self, chunk: Chunk) -> np.ndarray:
        faces, level = len(chunk.lips), float(chunk.mixture.std()) / _TRAINING_RMS
        if not level:
            return np.zeros((faces, chunk.length), np.float32)
        lips = torch.from_numpy(chunk.lips)
        if faces < self._speakers_per_pass:  # black frames represent missing video, as in training
            lips = torch.cat([lips, torch.zeros_like(lips)])
        mixture = torch.from_numpy(chunk.mixture / level)
        outputs = self.network(mixture[None].to(self.device), lips[None].to(self.device))
        estimate = self._postprocess(outputs)[0, :faces, : chunk.length].float().cpu().numpy()
        if not np.isfinite(estimate).all():
            raise BadInput("the model returned samples that are not finite")
        return level * (estimate - estimate.mean(axis=1, keepdims=True))
