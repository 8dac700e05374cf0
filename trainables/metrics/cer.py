"""The character error rate of a Hugging Face recogniser on the estimate."""

import functools
import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...models.constants import SAMPLE_RATE
from ...search_spaces.errors import BadInput
from ..common.files import hash_directory
from .base import Metric, Target
from .metric_models import (
    MetricModelSettings,
    get_first_line,
    import_extra,
    make_test_signal,
    pad_to_min_length,
)

_WHISPER_WINDOW_SAMPLES = 30 * SAMPLE_RATE


class Cer:
    def __init__(self, target: Target) -> None:
        settings = target.metric_models.settings
        self._transcribe = _load_recogniser(
            settings.recogniser, settings.language, target.metric_models.device
        )
        self._transcript = normalize_transcript(target.text or "")
        self.scorable = bool(self._transcript)

    def __call__(self, estimate: np.ndarray) -> float:
        from rapidfuzz.distance.Levenshtein import distance

        return distance(self._transcript, normalize_transcript(self._transcribe(estimate))) / len(
            self._transcript
        )


def normalize_transcript(text: str) -> str:
    """Remove spaces, punctuation and invisible characters, and fold case and width."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return "".join(c for c in folded if unicodedata.category(c)[0] not in "ZPC")


class Recogniser:
    """Decodes greedily, in fp32. It runs no code from the model's repository."""

    def __init__(self, name: str, language: str | None, device: str | None) -> None:
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise BadInput(f"the recogniser {name} is not a directory")
        import_extra("rapidfuzz", "cer")
        # Otherwise transformers asks the hub to convert a model that has no safetensors.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        self._transformers = import_extra("transformers", "cer")
        try:
            with self._suppress_warnings():
                self._pipeline = self._transformers.pipeline(
                    "automatic-speech-recognition",
                    name,
                    device=device,
                    dtype="float32",
                    trust_remote_code=False,
                )
            if device:  # within a process group, the pipeline leaves its model on the CPU
                self._pipeline.device = self._pipeline.model.to(device).device
            self._generation = self._build_generation_options(language)
            self(make_test_signal(), max_new_tokens=1)
        except Exception as error:  # the hub, the files and the model raise different types
            raise BadInput(f"cannot use the recogniser {name}: {get_first_line(error)}") from None

    def __call__(self, signal: np.ndarray, **limits: int) -> str:
        options: dict[str, Any] = {}
        if self._generation:
            options["generate_kwargs"] = self._generation | limits
        if self._pipeline.type == "seq2seq_whisper" and len(signal) > _WHISPER_WINDOW_SAMPLES:
            options["return_timestamps"] = True  # required for long-form decoding
        audio = {"raw": pad_to_min_length(signal), "sampling_rate": SAMPLE_RATE}
        with self._suppress_warnings():
            return self._pipeline(audio, **options)["text"]

    def _build_generation_options(self, language: str | None) -> dict[str, Any]:
        model = self._pipeline.model
        architectures = model.config.architectures or []
        # It would get a randomly initialized head.
        if architectures and type(model).__name__ not in architectures:
            raise ValueError(f"it is a {architectures[0]}, which was not trained to transcribe")
        is_generative = self._pipeline.type.startswith("seq2seq")
        if is_generative and not model.config.is_encoder_decoder:
            raise ValueError("it needs a prompt; call it from a user-defined metric")
        options: dict[str, Any] = {"num_beams": 1, "do_sample": False} if is_generative else {}
        if is_generative and getattr(model.generation_config, "is_multilingual", False):
            return options | {"task": "transcribe", "language": language}
        if language:
            raise ValueError("it does not accept a language; leave the language unset")
        return options

    @contextmanager
    def _suppress_warnings(self) -> Iterator[None]:
        """Suppress transformers' warnings, which it would repeat for every clip."""
        logging = self._transformers.logging
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)


_load_recogniser = functools.cache(Recogniser)


@functools.cache
def _check_recogniser(name: str, language: str | None) -> None:
    """Load and discard the model, which downloads it once for all workers of this machine."""
    Recogniser(name, language, "cpu")


class _RecogniserProvider:
    def check(self, settings: MetricModelSettings) -> None:
        _check_recogniser(settings.recogniser, settings.language)

    def is_configured(self, settings: MetricModelSettings) -> bool:
        return "recogniser" in settings.model_fields_set

    def get_identity(self, settings: MetricModelSettings) -> dict[str, Any]:
        directory = Path(settings.recogniser)
        recogniser = hash_directory(directory) if directory.is_dir() else settings.recogniser
        return {"recogniser": recogniser, "language": settings.language}

    def describe_model(self, settings: MetricModelSettings) -> str:
        name, directory = settings.recogniser, Path(settings.recogniser)
        if directory.is_dir():
            name = f"the recogniser {directory.name} (digest {hash_directory(directory)[:12]})"
        return f"{name} with the language {settings.language}" if settings.language else name


CER = Metric(
    name="cer",
    label="CER",
    higher_is_better=False,
    decimals=3,
    definition="Character error rate: a clip's edit distance over the length of its transcript,"
    " without spaces, punctuation or case, and not capped at 1.",
    measure=Cer,
    needs=("text",),
    model_provider=_RecogniserProvider(),
    floor=1.0,  # every character is deleted
)
