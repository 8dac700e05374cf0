import dataclasses
import json
import os
import pickle
import shutil
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from avsweep.reports.results import Data
from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.data.indexing import file_metadata
from avsweep.trainables.data.indexing.file_metadata import FileMetadataCache
from avsweep.trainables.data.indexing.index import build_data_index, get_index_key
from avsweep.trainables.data.settings import SPLITS, DataSettings

ALL = set(SPLITS)


def list_changed_splits(before, after):
    return {split for split in SPLITS if before[split] != after[split]}


def get_clip_names(index, split):
    return {clip.audio.name for clip in index.splits[split].clips}


@pytest.mark.parametrize(
    ("split_by", "clips", "speakers"),
    [("speaker", [12, 12, 12], [4, 4, 4]), ("utterance", [12, 12, 12], [12, 12, 12])],
)
def test_splits_share_no_clip(empty, split_by, clips, speakers):
    index, settings = empty.add_speakers(12, 3, frames=5).open_data(split_by=split_by)
    assert len(set().union(*(get_clip_names(index, split) for split in SPLITS))) == 36
    data = Data(**index.describe_data(settings))
    assert list(data.clips.values()) == clips
    assert list(data.speakers.values()) == speakers
    assert data.test_speakers_seen == (split_by == "utterance")
    assert index.training_clips == 12
    assert index.describe_data(settings).keys() == {
        field.name for field in dataclasses.fields(Data)
    }
    assert pickle.loads(pickle.dumps(index)) == index


def test_shares_and_seed_decide_the_split(empty):
    empty.add_speakers(2, 20, frames=5)
    index = empty.build_index(split_by="utterance", validation_share=0.2, test_share=0.3)
    assert [len(get_clip_names(index, split)) for split in SPLITS] == [20, 8, 12]
    assert get_clip_names(
        empty.build_index(split_by="utterance", test_share=0.3), "test"
    ) == get_clip_names(index, "test")
    reseeded = empty.build_index(split_by="utterance", test_share=0.3, seed=1)
    assert get_clip_names(reseeded, "test") != get_clip_names(index, "test")


def test_all_errors_are_listed_at_once(corpus):
    root = corpus.root
    (root / "s0/c0.npy").unlink()
    (root / "s0/c1.npy").unlink()
    (root / "s1/c0.wav").write_text("no audio")
    (root / "s1/c1.wav").unlink()
    (root / "s2/c0.npy").unlink()
    (root / "s2/c0.mp4").write_bytes(b"")
    np.save(root / "s3/c0.npy", corpus.make_frames(30))
    corpus.write_audio("s4/c0.wav", np.full(12 * 640, np.nan))
    corpus.add_clip("s5/blip", frames=2)
    corpus.add_clip("stray")
    (root / "s5/c0.wav").unlink()
    (root / "s5/c0.wav").symlink_to(root / "gone.wav")
    with pytest.raises(BadInput) as raised:
        corpus.build_index(rirs=str(root / "rooms"), noise=str(root / "stray.wav"))
    for expected in (
        "s0/c0.wav: has no mouth file",
        "s0/c1.wav: has no mouth file",
        "s1/c0.wav: cannot be read",
        "s1/c1.npy: has no audio file",
        "s2/c0.mp4: cannot be read",
        "s3/c0.npy: is 1.20 s long at 25 frames per second, but its audio is 0.48 s",
        "s4/c0.wav: cannot be read: contains samples that are not finite",
        "s5/blip.wav: is 0.08 s long",
        "s5/c0.wav: is missing",
        "stray.wav: is outside",
        "rooms is missing",
        "stray.wav is not a directory",
    ):
        assert expected in str(raised.value)


def test_missing_or_empty_directory_is_one_error(empty):
    with pytest.raises(BadInput, match=r"1 error:\n.*nowhere is missing"):
        empty.build_index(path=str(empty.root / "nowhere"))
    with pytest.raises(BadInput, match=r"1 error:\n.*a subdirectory for each speaker"):
        empty.build_index()


@pytest.mark.parametrize(
    ("speakers", "values", "fix"),
    [
        (5, {}, "Provide 6 speakers, or set data.split_by to utterance"),
        (6, {"talkers": (0.9, 0.1, 0)}, "allow fewer in data.talkers"),
        (6, {"split_by": "utterance"}, "at least three clips each"),
        (8, {"test_share": 0.7}, "Lower data.validation_share or data.test_share"),
    ],
)
def test_too_few_speakers_error_has_hint(empty, speakers, values, fix):
    with pytest.raises(BadInput, match=f"too few speakers.*{fix}"):
        empty.add_speakers(speakers, frames=5).build_index(**values)


def test_copy_with_extra_files_has_same_identity(corpus, tmp_path):
    corpus.add_clip("说话人 José/会议 1/clip_1_-x.v2")
    clean = corpus.get_identities()
    corpus.root = Path(shutil.copytree(corpus.root, tmp_path / "我的 数据 [1]"))
    root = corpus.root
    (root / "s0/c0.wav").rename(root / "s0/c0.WAV")
    (root / "s0/c0.npy").rename(root / "s0/c0.NPY")
    (root / "说话人 José").rename(root / unicodedata.normalize("NFD", "说话人 José"))
    (root / "s1").rename(tmp_path / "elsewhere")
    (root / "s1").symlink_to(tmp_path / "elsewhere")
    (root / "s2/loop").symlink_to(root)
    for extra_file in (".DS_Store", "s0/._c1.wav", "__MACOSX/s0/c0.wav", ".git/a.wav", "sheet.png"):
        (root / extra_file).parent.mkdir(parents=True, exist_ok=True)
        (root / extra_file).write_bytes(b"\0\5\26\7")
    assert corpus.get_identities() == clean
    assert sum(len(get_clip_names(corpus.build_index(), split)) for split in SPLITS) == 13


@pytest.mark.parametrize("kind", ["audio", "mouth", "rirs", "noises"])
def test_replaced_test_file_changes_the_test_identity_alone(corpus, sounds, kind):
    before = corpus.get_identities(**sounds)
    test = corpus.build_index(**sounds).splits["test"]
    if kind == "mouth":
        np.save(test.clips[0].mouth.path, corpus.make_frames(13))
    else:
        file = test.clips[0].audio if kind == "audio" else getattr(test, kind)[0]
        corpus.write_audio(file.path, corpus.make_tones(13))
    assert list_changed_splits(before, corpus.get_identities(**sounds)) == {"test"}


CHANGES = [
    ({"test_mixtures": 7}, {"test"}),
    ({"validation_mixtures": 7}, {"validation"}),
    ({"segment_seconds": 1}, {"train"}),
    ({"damage": {"blur": 0.5}}, {"train"}),
    ({"augment_lips": False}, {"train"}),
    ({"ratio_db": (0, 5)}, ALL),
    ({"rirs": "simulated"}, ALL),
    ({"noise": "simulated"}, ALL),
    ({"snr_db": (5, 6)}, set()),  # there is no noise
    ({"ratio_db": (-5, 5), "test_mixtures": 48}, set()),
]


def test_setting_changes_only_splits_that_it_affects(corpus):
    before = corpus.get_identities()
    assert json.loads(json.dumps(before)) == before
    for values, splits in CHANGES:
        assert list_changed_splits(before, corpus.get_identities(**values)) == splits, values
        assert get_index_key(corpus.build_settings(**values)) == get_index_key(
            corpus.build_settings()
        )
    noisy = corpus.get_identities(noise="simulated")
    assert (
        list_changed_splits(noisy, corpus.get_identities(noise="simulated", snr_db=(5, 6))) == ALL
    )


def test_key_covers_what_indexing_reads():
    others = [
        {},
        {"path": "other"},
        {"path": ["corpus", "other"]},
        {"validation": "other"},
        {"test": "other"},
        {"split_by": "utterance"},
        {"seed": 1},
        {"validation_share": 0.2},
        {"test_share": 0.2},
        {"talkers": (0.5, 0.5, 0)},
        {"rirs": "folder"},
        {"noise": "folder"},
    ]
    keys = {get_index_key(DataSettings(**{"path": "corpus", **values})) for values in others}
    assert len(keys) == len(others)


@pytest.fixture
def reads(monkeypatch):
    paths, inspect = [], file_metadata._inspect_file

    def record_inspection(kind, path, should_decode):
        paths.append(Path(path))
        return inspect(kind, path, should_decode)

    monkeypatch.setattr(file_metadata, "_inspect_file", record_inspection)
    return paths


def test_interrupted_first_indexing_keeps_its_work(corpus, reads, monkeypatch):
    add = FileMetadataCache.add_records

    def add_and_interrupt(metadata_cache, batch):
        if len(metadata_cache.records) == 8:
            raise KeyboardInterrupt
        add(metadata_cache, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(file_metadata, "FILES_PER_BATCH", 4)
        patch.setattr(FileMetadataCache, "add_records", add_and_interrupt)
        corpus.build_index()
    (metadata_cache,) = corpus.cache.glob("files/*")
    metadata_cache.write_bytes(metadata_cache.read_bytes() + b'\n{"truncated": [1,')
    reads.clear()
    resumed = corpus.build_index()
    assert len(reads) == 24 - 8
    assert corpus.build_index() == resumed
    assert len(reads) == 24 - 8
    assert build_data_index(corpus.build_settings(), corpus.cache / "fresh") == resumed


def test_metadata_cache_is_compacted(tmp_path):
    for version in range(20):
        FileMetadataCache(tmp_path / "ledger").add_records({"file": [version]})
    assert FileMetadataCache(tmp_path / "ledger").records == {"file": [19]}
    assert len((tmp_path / "ledger").read_text().splitlines()) <= 3


@pytest.mark.parametrize("terminal", [False, True])
def test_only_many_new_files_show_progress(corpus, monkeypatch, capsys, terminal):
    build_data_index(corpus.build_settings(), corpus.cache / "small")
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(file_metadata, "MIN_FILES_FOR_PROGRESS", 10)
    monkeypatch.setattr(file_metadata, "FILES_PER_BATCH", 1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    corpus.build_index()
    out, err = capsys.readouterr()
    assert not out
    if terminal:
        assert "12/12" in err
    else:
        assert err.splitlines()[:2] == [f"Reading the audio of corpus: {n} of 12" for n in (0, 12)]
    corpus.build_index()
    assert capsys.readouterr() == ("", "")


def test_many_errors_of_one_kind_do_not_hide_others(corpus):
    for number in range(300):
        (corpus.root / f"s0/orphan{number}.wav").touch()
    (corpus.root / "s5/c1.wav").write_text("no audio")
    lines = corpus.get_error_message().splitlines()
    assert len(lines) == 1 + 50 + 1 + 1
    assert "s5/c1.wav: cannot be read" in lines[-2]
    (listing,) = corpus.cache.glob("errors-*")
    assert f"250 more of these kinds; {listing}" in lines[-1]
    assert len(listing.read_text().splitlines()) == 301


def test_file_is_read_again_only_when_its_size_or_time_changes(corpus, reads):
    first = corpus.build_index()
    reads.clear()
    assert corpus.build_index() == first
    assert reads == []

    touched, grown = corpus.root / "s0/c0.wav", corpus.root / "s1/c0.npy"
    os.utime(touched, ns=(1, 1))
    time = grown.stat().st_mtime_ns
    np.save(grown, corpus.make_frames(13))
    os.utime(grown, ns=(time, time))
    corpus.build_index()
    assert reads == [touched, grown]


def test_openslr_28_provides_rirs_and_noises(corpus, tmp_path):
    root = tmp_path / "RIRS_NOISES"
    real = "real_rirs_isotropic_noises"
    responses = {
        f"{real}/RVB2014_type1_rir_largeroom1_far_angla",
        f"{real}/air_type1_air_binaural_office_1",
        *(
            f"simulated_rirs/{size}room/Room00{room}/Room00{room}-0000{number}"
            for size in ("small", "large")
            for room in (1, 2)
            for number in (1, 2, 3)
        ),
    }
    noises = {
        f"{real}/RVB2014_type1_noise_largeroom1_1",
        *(f"pointsource_noises/noise-free-sound-000{number}" for number in range(3)),
    }
    for name in responses | noises:
        corpus.write_audio(root / f"{name}.wav", np.eye(50, 2))
    (root / real / "rir_list").write_text("--rir-id 00001")

    splits = corpus.build_index(rirs=str(root), noise=str(root)).splits.values()
    assert sorted(file.name for split in splits for file in split.rirs) == sorted(responses)
    assert sorted(file.name for split in splits for file in split.noises) == sorted(noises)
    assert all(split.rirs and split.noises for split in splits)
    rooms = [
        room
        for split in splits
        for room in {Path(file.name).parent for file in split.rirs if "Room" in file.name}
    ]
    assert len(rooms) == 4  # none is in two splits


def test_silent_and_too_few_sounds_are_rejected(corpus, sounds):
    for kind in ("rirs", "noise"):
        corpus.write_audio(f"{sounds[kind]}/0.wav", np.zeros(100))
    Path(sounds["rirs"], "1.wav").unlink()
    with pytest.raises(BadInput) as raised:
        corpus.build_index(**sounds)
    assert "rirs/0.wav: cannot be read: is silent" in str(raised.value)
    assert "noise/0.wav: is silent" in str(raised.value)
    assert "set data.rirs to simulated" in str(raised.value)


@pytest.mark.parametrize(
    "values",
    [
        {"talkers": (0.5, 0.2, 0)},
        {"ratio_db": (5, -5)},
        {"validation_share": 0.5, "test_share": 0.5},
        {"segment_seconds": 0},
        {"test": []},
        {"validation": ["a", ""]},
        {"damage": {"blur": 2}},
    ],
)
def test_invalid_settings_are_rejected(values):
    with pytest.raises(ValidationError):
        DataSettings(path="corpus", **values)


def test_real_speech_splits_by_utterance(shared, tmp_path):
    for speaker in ("s1", "s2"):
        (tmp_path / "grid" / speaker).mkdir(parents=True)
        for file in sorted((shared / "data/grid" / speaker).iterdir())[:6]:
            shutil.copy(file, tmp_path / "grid" / speaker)
    directories = {kind: str(shared / "data" / kind) for kind in ("rirs", "noise")}
    settings = DataSettings(path=str(tmp_path / "grid"), split_by="utterance", **directories)
    splits = build_data_index(settings, tmp_path / "cache").splits.values()
    assert [(len(s.clips), len(s.rirs), len(s.noises)) for s in splits] == [
        (2, 5, 5),
        (2, 1, 1),
        (2, 1, 1),
    ]
    assert {(clip.frames, clip.mouth.length) for s in splits for clip in s.clips} == {(75, 75)}
