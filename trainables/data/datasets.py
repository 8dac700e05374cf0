"""The datasets: unbounded for training, and a fixed list for validation and test."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.random import Generator
from torch.utils.data import Dataset

from ...models.constants import FRAME_RATE, SAMPLES_PER_FRAME
from ..common.files import group_by
from ..media.decoding import read_audio
from .batch import Batch
from .clips import Clip
from .indexing.index import DataIndex
from .indexing.validation import LENGTH_TOLERANCE_FRAMES
from .settings import DataSettings, Split
from .simulation.mixer import compute_source_ratio_db, decode_cached, render_scene
from .simulation.scene import (
    VISIBLE_SPEAKERS,
    RandomStreams,
    Scene,
    build_premixed_scene,
    sample_other_speaker,
    sample_scene,
)
from .video_augmentation import DEGRADATIONS, Condition, apply_random_degradations

MAX_SIMULATED_FRAMES = 10 * FRAME_RATE  # limits the memory that evaluation needs


class DynamicMixingDataset(Dataset[Batch]):
    """Training examples. Example n is a pure function of (seed, n), for any n >= 0."""

    def __init__(self, data_index: DataIndex, settings: DataSettings, seed: int) -> None:
        self._split_data = data_index.select_training_data(settings)
        self._cycle, self._order = -1, np.empty(0, int)
        self._settings = settings.apply_training_overrides()
        self._seed, self._ratio_range = seed, data_index.get_ratio_range(settings, "train")

    def get_scene(self, index: int) -> Scene:
        streams = RandomStreams("train", self._seed, index)
        rng = streams.get_generator("visible")
        frames, premixed = self._settings.segment_frames, self._split_data.premixed
        if premixed and (position := self._get_shuffled_position(index)) < len(premixed):
            return build_premixed_scene(
                premixed[position], frames, rng.random(), rng.random() < 0.5
            )
        visible: list[Clip] = []
        for _ in range(VISIBLE_SPEAKERS):
            visible.append(sample_other_speaker(self._split_data.clips, visible, rng))
        # A speaker with many clips is more often sampled first than second.
        rng.shuffle(visible)  # pyright: ignore[reportArgumentType]
        positions = rng.random(VISIBLE_SPEAKERS).tolist()
        return sample_scene(
            visible, positions, frames, self._split_data, self._settings, self._ratio_range, streams
        )

    def __getitem__(self, index: int) -> Batch:
        rng = RandomStreams("train", self._seed, index).get_generator("lips")
        example = render_scene(self.get_scene(index), rng if self._settings.augment_lips else None)
        for lips in example.lips.numpy():
            apply_random_degradations(lips, self._settings.damage, rng)
        return example

    def _get_shuffled_position(self, index: int) -> int:
        """Map `index` into a shuffled cycle of the published mixtures and the single clips."""
        size = len(self._split_data.premixed) + len(self._split_data.clips)
        cycle, offset = divmod(index, size)
        if cycle != self._cycle:
            rng = RandomStreams("train", self._seed, cycle).get_generator("order")
            self._cycle, self._order = cycle, rng.permutation(size)
        return int(self._order[offset])


class EvaluationDataset(Dataset[Batch]):
    """Published mixtures, then simulated ones trimmed to the shorter clip and to ten seconds.

    `condition` degrades both videos and not the audio. A longer dataset extends a shorter one.
    """

    def __init__(
        self,
        data_index: DataIndex,
        settings: DataSettings,
        split: Split,
        condition: Condition | Literal["clean"] = "clean",
    ) -> None:
        self._split_data = data_index.splits[split]
        self._settings = settings
        self._split: Split = split
        self._ratio_range = data_index.get_ratio_range(settings, split)
        self._degrade = None if condition == "clean" else DEGRADATIONS[condition]
        if self._degrade:
            data_index.check_has_pixels("evaluate.conditions", [condition])
        self._published_count, simulated_count = data_index.count_mixtures(settings, split)
        pairs = _iter_balanced_pairs(
            self._split_data.clips, self._get_streams(0).get_generator("visible")
        )
        self._pairs = list(islice(pairs, simulated_count))
        self._ratios_db: dict[int, float] = {}

    def __len__(self) -> int:
        return self._published_count + len(self._pairs)

    def __getitem__(self, index: int) -> Batch:
        example = render_scene(self.get_scene(index))
        if self._degrade:
            rng = self._get_streams(index).get_generator("lips")
            for lips in example.lips.numpy():
                self._degrade(lips, rng)
        return example

    def get_scene(self, index: int) -> Scene:
        frames = self._count_frames(index)
        if index < self._published_count:
            return build_premixed_scene(
                self._split_data.premixed[index], frames, 0.0, swapped=False
            )
        pair, streams = self._pairs[index - self._published_count], self._get_streams(index)
        return sample_scene(
            pair,
            [0.0] * VISIBLE_SPEAKERS,
            frames,
            self._split_data,
            self._settings,
            self._ratio_range,
            streams,
        )

    @property
    def total_length(self) -> int:
        return sum(map(self.get_length, range(len(self))))

    def get_length(self, index: int) -> int:
        """Return the length of mixture `index` in samples."""
        return self._count_frames(index) * SAMPLES_PER_FRAME

    def describe_scene(self, index: int) -> dict[str, Any]:
        """Return a scene's metadata.

        Without references, its targets are zero and its ratios NaN.
        """
        scene = self.get_scene(index)
        clips = [talker.clip for talker in scene.talkers]
        if scene.premixed:
            if index not in self._ratios_db:
                self._ratios_db[index] = compute_source_ratio_db(scene.premixed)
            name, ratio_db = scene.premixed.audio.name, self._ratios_db[index]
            ratios_db = [ratio_db, -ratio_db]
        else:
            name = " + ".join(clip.audio.name for clip in clips[:VISIBLE_SPEAKERS])
            ratios_db = [scene.compute_ratio_db(target) for target in range(VISIBLE_SPEAKERS)]
        # The transcript of a trimmed clip would contain words that are not in the audio.
        texts = [
            c.text if c.frames <= scene.frames + LENGTH_TOLERANCE_FRAMES else None for c in clips
        ]
        return {
            "name": name,
            "texts": texts[:VISIBLE_SPEAKERS],
            "referenced": not scene.premixed or scene.premixed.has_reference,
            "speakers": [clip.speaker for clip in clips[:VISIBLE_SPEAKERS]],
            "talkers": [clip.speaker for clip in clips],
            "ratio_db": ratios_db,
        }

    def iter_enrolment_clips(self, speaker: str) -> Iterator[np.ndarray]:
        """Yield each clean clip (time,) of `speaker` in this split."""
        files = (clip.audio for clip in self._clean_clips.get(speaker, ()))
        return (decode_cached(audio, read_audio) for audio in files if not audio.is_blank)

    @cached_property
    def _clean_clips(self) -> dict[str, list[Clip]]:
        return _group_by_speaker(self._split_data.clips + self._split_data.sources)

    def _count_frames(self, index: int) -> int:
        if index < self._published_count:
            return self._split_data.premixed[index].frames
        pair = self._pairs[index - self._published_count]
        return min(MAX_SIMULATED_FRAMES, *(clip.frames for clip in pair))

    def _get_streams(self, index: int) -> RandomStreams:
        return RandomStreams(self._split, self._settings.seed, index)


def _group_by_speaker(clips: Sequence[Clip]) -> dict[str, list[Clip]]:
    return group_by(clips, lambda clip: clip.speaker)


def _iter_balanced_pairs(clips: Sequence[Clip], rng: Generator) -> Iterator[tuple[Clip, Clip]]:
    """Yield pairs that cycle through all speakers, and through each speaker's clips."""
    clip_cycles = {
        speaker: _cycle_shuffled(group, rng) for speaker, group in _group_by_speaker(clips).items()
    }
    speakers = _cycle_shuffled(list(clip_cycles), rng)
    first = next(speakers)
    while True:
        second = next(speakers)
        # A speaker can repeat at the boundary of two cycles, and is then paired with the next one.
        partner = next(speakers) if second == first else second
        yield next(clip_cycles[first]), next(clip_cycles[partner])
        first = second if second == first else next(speakers)


def _cycle_shuffled[T](items: Sequence[T], rng: Generator) -> Iterator[T]:
    while True:
        yield from (items[i] for i in rng.permutation(len(items)))
