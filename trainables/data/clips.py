"""The records of validated files, clips and mixtures."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...models.constants import FRAME_RATE, SAMPLES_PER_FRAME

MAX_CLIP_MINUTES = 20  # a clip is decoded whole, and must fit in a worker's decode cache
MAX_CLIP_FRAMES = MAX_CLIP_MINUTES * 60 * FRAME_RATE


class MediaFile(NamedTuple):
    """An audio or mouth file, with the metadata that indexing read from it."""

    name: str  # relative to its directory, with forward slashes and no suffix
    path: str
    digest: str
    length: int  # samples at 16 kHz, or video frames at 25 fps
    is_blank: bool  # audio whose samples are all equal, or a black `.npy` of mouth frames
    features: int | None = None  # the width of precomputed lip features
    tail_checksum: int = 0  # of the audio's last samples, independent of the container
    decoder_version: int = 0  # 1 if avsweep 0.2.0 decoded it differently; part of the digest
    checksum: int | None = None  # the CRC-32 of its bytes when it was indexed


class Clip(NamedTuple):
    """One speaker's utterance."""

    speaker: str
    audio: MediaFile
    mouth: MediaFile
    text: str | None = None

    @property
    def frames(self) -> int:
        """The length of the audio in video frames.

        The video is trimmed, or repeats its last frame.
        """
        return round(self.audio.length / SAMPLES_PER_FRAME)


class PremixedMixture(NamedTuple):
    """A mixture that is part of its dataset."""

    audio: MediaFile
    clips: tuple[Clip, Clip]
    has_reference: bool  # if not, each clip's audio is the mixture

    @property
    def frames(self) -> int:
        """The length in video frames, rounded up so that every sample is scored."""
        return -(-self.audio.length // SAMPLES_PER_FRAME)


class SerializedList[T](Sequence[T]):
    """A list of pickled items. It transfers to a worker without constructing each item there."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._rows = list(map(pickle.dumps, items))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return list(map(pickle.loads, rows)) if isinstance(index, slice) else pickle.loads(rows)

    def __iter__(self) -> Iterator[T]:
        return map(pickle.loads, self._rows)

    def select_items(self, indexes: Iterable[int]) -> "SerializedList[T]":
        selected = SerializedList[T]()
        selected._rows = [self._rows[index] for index in indexes]
        return selected

    def __add__(self, other: "SerializedList[T]") -> "SerializedList[T]":
        joined = SerializedList[T]()
        joined._rows = self._rows + other._rows
        return joined

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SerializedList) and list(self) == list(other)
