import json
import pickle
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile

from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.data.settings import SPLITS, DataSettings


class Corpus:
    """Clips whose content encodes their position.

    In frame k, the gray level is 4k and the tone has 10 + k cycles.
    """

    def __init__(self, root, cache):
        self.root, self.cache = root, cache

    def add_speakers(self, speakers=6, clips=2, frames=12):
        for speaker in range(speakers):
            for clip in range(clips):
                self.add_clip(f"s{speaker}/c{clip}", frames, seed=100 * speaker + clip)
        return self

    def add_clip(self, name, frames=12, seed=None):
        seed = zlib.crc32(name.encode()) if seed is None else seed
        self.write_audio(f"{name}.wav", self.make_tones(frames, seed=seed))
        np.save(self.root / f"{name}.npy", self.make_frames(frames))

    def write_audio(self, relative, audio, rate=16000, subtype="FLOAT"):
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, audio, rate, subtype)

    def write_video(self, relative, images, rate=25, stamps=None):
        with av.open(self.root / relative, "w", format="mp4") as container:
            stream = container.add_stream("libx264", rate, {"qp": "1", "preset": "ultrafast"})
            stream.codec_context.height, stream.codec_context.width = images.shape[1:]
            for stamp, image in zip(stamps or range(len(images)), images, strict=True):
                frame = av.VideoFrame.from_ndarray(image, "gray")
                frame.pts, frame.time_base = stamp, Fraction(1, rate)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())

    def create_sibling(self, name):
        (self.root.parent / name).mkdir()
        return Corpus(self.root.parent / name, self.cache)

    def write_two_mix(self, clip="63{speaker:017}_{number:05}", frames=12):
        """Write a 2Mix tree with three speakers per split, and a mixture for each pair of them."""
        (self.root / "mouths").mkdir()
        for first, split in ((0, "tr"), (3, "cv"), (6, "tt")):
            for pair in ((0, 1), (1, 2), (2, 0)):
                clips = [clip.format(speaker=first + position, number=4) for position in pair]
                self.add_mixture(split, clips, frames)
        return self

    def add_mixture(self, split, clips, frames=12):
        name = f"{clips[0]}_3.28669_{clips[1]}_-3.28669"
        gains = (1, 0.5)
        sources = [
            gain * self.make_tones(frames, seed=zlib.crc32(clip.encode()))
            for clip, gain in zip(clips, gains, strict=True)
        ]
        for kind, audio in zip(("s1", "s2", "mix"), (*sources, sum(sources)), strict=True):
            self.write_audio(f"audio/wav16k/min/{split}/{kind}/{name}.wav", audio)
        for clip in clips:
            # The video is longer than the mixture, and a corner pixel identifies its clip.
            images = self.make_frames(frames + 5)
            images[:, 4, 4] = zlib.crc32(clip.encode()) % 256
            np.savez(self.root / f"mouths/{clip}.npz", data=images)

    def write_challenge(self, level="track1/dev", scenes=2, sources=True):
        points = np.random.default_rng(0).uniform(20, 44, (68, 2)).astype(np.float32)
        for kind in ("mix", "remix"):
            rows = []
            for number in range(scenes):
                scene = self.root / level / kind / f"{number:03}"
                seed = zlib.crc32(f"{level}/{kind}/{number}".encode())
                voices = {f"s{n}": self.make_tones(6, seed=seed + n) / n for n in (1, 2)}
                self.write_audio(scene / "mix.wav", sum(voices.values()))
                for talker, voice in voices.items():
                    self.write_video(scene / f"{talker}.mp4", self.make_frames(6, side=64))
                    (scene / f"{talker}.pkl").write_bytes(pickle.dumps([None, *[points] * 5]))
                    if sources:
                        (scene / f"{talker}.txt").write_text(f"你好 {talker}\r\n", "utf-8-sig")
                    if sources and kind == "remix":
                        self.write_audio(scene / f"{talker}.wav", voice)
                rows.append({"mix_id": scene.name, "s1_speaker": "王", "s2_speaker": f"李{number}"})
            if sources:
                (self.root / level / f"{kind}_manifest.json").write_text(json.dumps(rows))
        return self

    def get_identities(self, **values):
        index, settings = self.open_data(**values)
        return {split: index.get_split_identity(settings, split) for split in SPLITS}

    def describe_data(self, **values):
        return self.build_index(**values).describe_data(self.build_settings(**values))

    def get_error_message(self, **values):
        with pytest.raises(BadInput) as raised:
            self.build_index(**values)
        return str(raised.value)

    def build_settings(self, **values):
        return DataSettings(**{"path": str(self.root), "segment_seconds": 0.32, **values})

    def build_index(self, **values):
        return build_data_index(self.build_settings(**values), self.cache)

    def open_data(self, **values):
        return self.build_index(**values), self.build_settings(**values)

    @staticmethod
    def make_tones(frames, rate=16000, seed=0):
        cycles = np.arange(rate // 25) / (rate // 25) * (10 + np.arange(frames))[:, None]
        loudness = np.random.default_rng(seed).uniform(0.2, 0.3, (frames, 1))
        return (loudness * np.sin(2 * np.pi * cycles)).ravel()

    @staticmethod
    def make_frames(frames, side=96):
        return np.tile(4 * np.arange(frames, dtype=np.uint8)[:, None, None], (1, side, side))

    @staticmethod
    def decode_audio_indexes(audio):
        return np.abs(np.fft.rfft(np.asarray(audio).reshape(-1, 640))).argmax(axis=1) - 10

    @staticmethod
    def decode_video_indexes(lips):
        return np.rint(np.asarray(lips).mean(axis=(1, 2)) / 4).astype(int)


@pytest.fixture
def empty(tmp_path):
    root = tmp_path / "corpus"
    root.mkdir()
    return Corpus(root, tmp_path / "cache")


@pytest.fixture
def corpus(empty):
    return empty.add_speakers()


@pytest.fixture
def sounds(tmp_path):
    """Settings for four RIRs (a pulse and an echo) and four short noises."""
    rng = np.random.default_rng(0)
    for kind in ("rirs", "noise"):
        (tmp_path / kind).mkdir()
    for number in range(4):
        response = np.zeros(2000)
        response[[900 + number, 1200 + number]] = -0.4, -0.2
        soundfile.write(tmp_path / f"rirs/{number}.wav", response, 16000, "FLOAT")
        soundfile.write(tmp_path / f"noise/{number}.wav", rng.normal(0, 0.1, 3000), 16000)
    return {kind: str(tmp_path / kind) for kind in ("rirs", "noise")}
