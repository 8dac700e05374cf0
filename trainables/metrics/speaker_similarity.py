"""Speaker similarity between an estimate and its enrolment, with a WeSpeaker model."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from ...models.constants import SAMPLE_RATE
from ...search_spaces.errors import BadInput
from ..common.files import hash_file
from .base import Metric, Target, normalize_peak
from .metric_models import (
    MetricModelSettings,
    create_onnx_session,
    get_first_line,
    make_test_signal,
    pad_to_min_length,
)

_MEL_BINS = 80
_FULL_SCALE = 32768


class SpeakerSimilarity:
    def __init__(self, target: Target) -> None:
        self._embed = _load_embedder(
            _get_model_path(target.metric_models.settings), target.metric_models.threads
        )
        enrolment = target.enrolment
        assert enrolment is not None
        if enrolment.embeddings is None:
            clips = (clip for clip in enrolment.clips() if clip.min() < clip.max())
            enrolment.embeddings = [self._embed(normalize_peak(clip)) for clip in clips]
        self._centroid = np.sum(enrolment.embeddings, axis=0)
        self.scorable = bool(enrolment.embeddings)

    def __call__(self, estimate: np.ndarray) -> float:
        return float(self._embed(estimate) @ self._centroid / np.linalg.norm(self._centroid))


class Embedder:
    """Maps a signal to a vector of length one."""

    def __init__(self, path: Path, threads: int) -> None:
        try:
            self._session = create_onnx_session(path, threads, "speaker")
            self(make_test_signal())
        except BadInput:
            raise
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise BadInput(
                f"{path} is not an ONNX model from (batch, frame, {_MEL_BINS}) filter banks to "
                f"(batch, feature) embeddings: {get_first_line(error)}"
            ) from None

    def __call__(self, signal: np.ndarray) -> np.ndarray:
        import torch
        from torchaudio.compliance.kaldi import fbank

        banks = fbank(
            torch.from_numpy(pad_to_min_length(signal) * _FULL_SCALE)[None],
            num_mel_bins=_MEL_BINS,
            sample_frequency=SAMPLE_RATE,
            window_type="hamming",
            dither=0.0,
        )
        features = {self._session.get_inputs()[0].name: (banks - banks.mean(0))[None].numpy()}
        embeddings = self._session.run(None, features)[0]
        if embeddings.ndim != 2:
            raise ValueError(f"its output has the shape {embeddings.shape}")
        return embeddings[0].astype(np.float64) / np.linalg.norm(embeddings[0])


_load_embedder = functools.cache(Embedder)


def _get_model_path(settings: MetricModelSettings) -> Path:
    if settings.speaker_model is None:
        raise BadInput(
            "spk_sim needs a WeSpeaker ONNX file, such as cnceleb_resnet34_LM.onnx. Set it in "
            "evaluate.speaker_model, or with --speaker-model for `avsweep score`."
        )
    if not (path := Path(settings.speaker_model)).is_file():
        raise BadInput(f"the speaker model {path} is not a file")
    return path


class _SpeakerModelProvider:
    def check(self, settings: MetricModelSettings) -> None:
        _load_embedder(_get_model_path(settings), 1)

    def is_configured(self, settings: MetricModelSettings) -> bool:
        return settings.speaker_model is not None

    def get_identity(self, settings: MetricModelSettings) -> dict[str, Any]:
        return {"speaker_model": hash_file(_get_model_path(settings))}

    def describe_model(self, settings: MetricModelSettings) -> str:
        path = _get_model_path(settings)
        return f"{path.name} (SHA-256 {hash_file(path)[:12]})"


SPEAKER_SIMILARITY = Metric(
    name="spk_sim",
    label="Speaker similarity",
    decimals=3,
    definition="The cosine between the estimate's embedding and the mean of the unit-length"
    " embeddings of the speaker's clean clips in the split.",
    measure=SpeakerSimilarity,
    needs=("enrolment",),
    model_provider=_SpeakerModelProvider(),
    floor=-1.0,
)
