"""Describes a mixture as data (sources, positions, levels), and samples one."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ..clips import Clip, MediaFile, PremixedMixture
from ..indexing.split_data import SplitData
from ..settings import SPLITS, DataSettings, Split

VISIBLE_SPEAKERS = 2

Sound = MediaFile | int  # a recording, or the seed of a simulated one


class Talker(NamedTuple):
    clip: Clip
    position: float  # in [0, 1): selects among the clip's segments with speech
    level_db: float  # after reverberation
    rir: Sound | None


class Noise(NamedTuple):
    sound: Sound
    position: float
    snr_db: float  # of all talkers together


class Scene(NamedTuple):
    frames: int
    talkers: list[Talker]  # the first two are visible
    noise: Noise | None
    premixed: PremixedMixture | None = None  # if set, it is the mixture, at its original levels

    def compute_ratio_db(self, target: int) -> float:
        """Return the level of talker `target` over the summed power of the others."""
        levels = [talker.level_db for talker in self.talkers]
        target_db = levels.pop(target)
        return target_db - 10 * float(np.log10(sum(10 ** (level / 10) for level in levels)))


class RandomStreams(NamedTuple):
    """One example's random generators, with an independent stream for each purpose.

    Enabling rooms, noise or degradations therefore changes no other sample. The purpose names and
    the order of `SPLITS` are part of the seeds.
    """

    split: Split
    seed: int
    example_index: int

    def get_generator(self, purpose: str) -> Generator:
        key = [
            SPLITS.index(self.split),
            zlib.crc32(purpose.encode()),
            self.seed,
            self.example_index,
        ]
        return np.random.default_rng(key)


def build_premixed_scene(
    premixed: PremixedMixture, frames: int, position: float, swapped: bool
) -> Scene:
    clips = premixed.clips[:: -1 if swapped else 1]
    return Scene(frames, [Talker(clip, position, 0.0, None) for clip in clips], None, premixed)


def sample_other_speaker(clips: Sequence[Clip], present: Sequence[Clip], rng: Generator) -> Clip:
    while True:
        clip = clips[int(rng.integers(len(clips)))]
        if all(clip.speaker != other.speaker for other in present):
            return clip


def sample_scene(
    visible: Sequence[Clip],
    positions: Sequence[float],
    frames: int,
    split_data: SplitData,
    settings: DataSettings,
    ratio_range: tuple[float, float],
    streams: RandomStreams,
) -> Scene:
    """Sample the levels, further talkers, RIRs and noise for two `visible` speakers."""
    rng = streams.get_generator("talkers")
    # Either speaker may be the louder one, even if the range is asymmetric.
    ratio_db = rng.uniform(*ratio_range) * (1 if rng.random() < 0.5 else -1)
    clips, positions, levels_db = list(visible), list(positions), [ratio_db / 2, -ratio_db / 2]
    cumulative = np.cumsum(settings.talkers)
    for _ in range(np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right")):
        clips.append(sample_other_speaker(split_data.clips, clips, rng))
        positions.append(rng.random())
        levels_db.append(-rng.uniform(*ratio_range))

    rirs = [None] * len(clips)
    if settings.rirs:
        rirs = _sample_sounds(split_data.rirs, len(clips), streams.get_generator("rooms"))
    noise = None
    if settings.noise:
        rng = streams.get_generator("noise")
        (sound,) = _sample_sounds(split_data.noises, 1, rng)
        noise = Noise(sound, rng.random(), rng.uniform(*settings.snr_db))
    return Scene(frames, list(map(Talker, clips, positions, levels_db, rirs)), noise)


def _sample_sounds(files: Sequence[MediaFile], count: int, rng: Generator) -> list[Sound]:
    if not files:
        return rng.integers(2**63, size=count).tolist()
    return [files[i] for i in rng.choice(len(files), count, replace=len(files) < count)]
