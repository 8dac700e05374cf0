import pickle
from collections import Counter
from typing import get_args

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from avsweep.trainables.data.batch import collate_examples
from avsweep.trainables.data.datasets import DynamicMixingDataset, EvaluationDataset
from avsweep.trainables.data.video_augmentation import Condition

BUSY = {"rirs": "simulated", "noise": "simulated", "damage": {"mask": 0.5, "shift": 0.5}}


def are_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def compute_ratio_db(signal, second):
    return 10 * np.log10(float(signal.square().sum() / second.square().sum()))


def test_example_is_a_function_of_seed_and_number(corpus):
    index, settings = corpus.open_data(**BUSY)
    mixtures = DynamicMixingDataset(index, settings, 3)
    numbers = [0, 1, 2, 10**12]
    examples = {number: mixtures[number] for number in numbers}
    copy = pickle.loads(pickle.dumps(mixtures))
    assert all(are_equal(copy[number], examples[number]) for number in reversed(numbers))
    assert not torch.equal(examples[0].mixture, examples[1].mixture)
    assert not torch.equal(examples[0].mixture, DynamicMixingDataset(index, settings, 4)[0].mixture)

    (batch,) = DataLoader(
        mixtures, batch_sampler=[numbers], collate_fn=collate_examples, num_workers=1
    )
    assert are_equal(batch, collate_examples(list(examples.values())))
    assert batch.lips.shape == (4, 2, 8, 88, 88)
    assert batch.reverberant.shape == batch.dry.shape == (4, 2, 8 * 640)
    assert [tensor.dtype for tensor in batch] == [torch.float32, torch.uint8, *[torch.float32] * 3]


def test_crops_keep_audio_and_video_in_sync(corpus):
    mixtures = DynamicMixingDataset(*corpus.open_data(), 0)
    starts = set()
    for number in range(30):
        example = mixtures[number]
        assert torch.equal(example.dry, example.reverberant)
        assert torch.equal(example.mixture, example.dry.sum(0))
        for audio, lips in zip(example.dry, example.lips, strict=True):
            assert (
                corpus.decode_audio_indexes(audio).tolist()
                == corpus.decode_video_indexes(lips).tolist()
            )
            starts.add(corpus.decode_audio_indexes(audio)[0])
    assert starts == set(range(5))


def test_short_clip_is_padded_with_silence_and_a_still_mouth(corpus):
    example = DynamicMixingDataset(*corpus.open_data(segment_seconds=0.6), 0)[0]
    assert corpus.decode_video_indexes(example.lips[0]).tolist() == [*range(12), 11, 11, 11]
    assert example.mixture.shape == (15 * 640,)
    assert not example.mixture[12 * 640 :].any()


def test_no_training_target_is_silent(empty):
    empty.add_speakers(frames=50)
    late = empty.make_tones(50) * (np.arange(50 * 640) >= 44 * 640)
    for speaker in range(6):
        empty.write_audio(f"s{speaker}/c0.wav", late * (1 + speaker / 10))
        empty.write_audio(f"s{speaker}/c1.wav", 0 * late)
    index, settings = empty.open_data()
    mixtures = DynamicMixingDataset(index, settings, 0)
    assert all(mixtures[number].dry.std(dim=1).min() > 0.01 for number in range(40))
    # Held out, a silent clip stays: it is counted as one without a score.
    test = collate_examples(list(EvaluationDataset(index, settings, "test")))
    assert test.mixture.isfinite().all()
    assert (test.dry.abs().amax(dim=2) == 0).sum() == 48


def test_two_visible_speakers_are_exchangeable(empty):
    empty.add_speakers(3, 3, frames=5)
    for clip in range(3, 20):
        empty.add_clip(f"s0/c{clip}", frames=5)
    mixtures = DynamicMixingDataset(*empty.open_data(split_by="utterance", ratio_db=(2, 5)), 0)
    scenes = [mixtures.get_scene(number) for number in range(1000)]
    positions = Counter(
        position for s in scenes for position in (0, 1) if s.talkers[position].clip.speaker == "s0"
    )
    assert abs(positions[0] - positions[1]) < 100
    assert 450 < sum(scene.compute_ratio_db(0) > 0 for scene in scenes) < 550
    assert all(2 <= abs(scene.compute_ratio_db(0)) <= 5 for scene in scenes)


def test_lips_are_cropped_and_flipped_in_training_only(corpus):
    frame = np.random.default_rng(0).integers(256, size=(96, 96), dtype=np.uint8)
    for file in corpus.root.glob("*/*.npy"):
        np.save(file, np.tile(frame, (12, 1, 1)))
    crops = {
        frame[top : top + 88, left : left + 88][:, ::step].tobytes(): (top, left, step)
        for top in range(9)
        for left in range(9)
        for step in (1, -1)
    }

    def collect_crops(mixtures):
        return {crops[mixtures[n].lips[1, 3].numpy().tobytes()] for n in range(40)}

    augmented = collect_crops(DynamicMixingDataset(*corpus.open_data(), 0))
    assert len(augmented) > 25
    assert {step for _, _, step in augmented} == {1, -1}
    assert collect_crops(DynamicMixingDataset(*corpus.open_data(augment_lips=False), 0)) == {
        (4, 4, 1)
    }
    assert collect_crops(EvaluationDataset(*corpus.open_data(), "test")) == {(4, 4, 1)}


def test_evaluation_pairs_are_balanced_and_distinct(empty):
    empty.add_speakers(5, 3, frames=5)
    for clip in range(3, 40):
        empty.add_clip(f"s0/c{clip}", frames=5)
    mixtures = EvaluationDataset(*empty.open_data(split_by="utterance", test_mixtures=100), "test")
    pairs = [mixtures.describe_scene(number)["speakers"] for number in range(len(mixtures))]
    assert all(first != second for first, second in pairs)
    assert set(Counter(speaker for pair in pairs for speaker in pair).values()) == {40}
    clips = Counter(t.clip for n in range(100) for t in mixtures.get_scene(n).talkers)
    assert [count for clip, count in clips.items() if clip.speaker == "s0"] == [10] * 4


def test_evaluation_mixtures_depend_only_on_data_seed(corpus):
    index, settings = corpus.open_data(test_mixtures=3)
    mixtures = EvaluationDataset(index, settings, "test")
    second = corpus.build_settings(test_mixtures=9, segment_seconds=1, damage={"no_video": 1})
    assert len(mixtures) == 3
    assert all(map(are_equal, mixtures, EvaluationDataset(index, second, "test")))
    assert mixtures.describe_scene(0) != EvaluationDataset(
        index, corpus.build_settings(seed=1), "test"
    ).describe_scene(0)


@pytest.mark.parametrize(("lengths", "frames"), [((9, 7), 7), ((260, 270), 250)])
def test_evaluation_mixtures_are_trimmed_to_shorter_clip_and_ten_seconds(empty, lengths, frames):
    for speaker, length in enumerate(lengths):
        for clip in range(3):
            empty.add_clip(f"s{speaker}/c{clip}", length)
    mixtures = EvaluationDataset(*empty.open_data(split_by="utterance"), "test")
    assert mixtures.get_length(0) == len(mixtures[0].mixture) == 640 * frames
    assert mixtures[0].lips.shape[1] == frames


@pytest.mark.parametrize("simulated", [True, False])
def test_scene_has_the_levels_that_it_states(corpus, sounds, simulated):
    sources = dict.fromkeys(sounds, "simulated") if simulated else sounds
    mixtures = EvaluationDataset(
        *corpus.open_data(**sources, snr_db=(7, 7), test_mixtures=6), "test"
    )
    for number, example in enumerate(mixtures):
        speech = example.reverberant.sum(0)
        torch.testing.assert_close(example.mixture, speech + example.noise)
        ratio = compute_ratio_db(*example.reverberant)
        assert mixtures.describe_scene(number)["ratio_db"] == pytest.approx(
            [ratio, -ratio], abs=1e-3
        )
        assert compute_ratio_db(speech, example.noise) == pytest.approx(7, abs=1e-3)
        assert not torch.allclose(example.dry, example.reverberant, atol=1e-3)


def test_dry_speech_is_aligned_with_the_direct_path(corpus, sounds):
    mixtures = DynamicMixingDataset(*corpus.open_data(rirs=sounds["rirs"]), 0)
    for number in range(8):
        example = mixtures[number]
        with_echo = example.dry[:, 300:] + 0.5 * example.dry[:, :-300]
        torch.testing.assert_close(example.reverberant[:, 300:], with_echo, atol=2e-4, rtol=0)
        # The crop also contains the reverberation of the speech before it.
        echo = (example.reverberant - example.dry)[0, :300]
        assert (echo.std() > 0.005) == (corpus.decode_video_indexes(example.lips[0])[0] > 0)


def test_loud_scene_is_scaled_uniformly(corpus):
    example = DynamicMixingDataset(*corpus.open_data(noise="simulated", snr_db=(-30, -30)), 0)[0]
    assert example.mixture.abs().max() == pytest.approx(0.99)
    assert example.mixture.dtype == torch.float32
    torch.testing.assert_close(example.mixture, example.dry.sum(0) + example.noise)


def test_extra_talkers_are_audible_but_not_visible(empty):
    index, settings = empty.add_speakers(12, 1, frames=5).open_data(
        talkers=(0.5, 0.3, 0.2), test_mixtures=600
    )
    mixtures = EvaluationDataset(index, settings, "test")
    facts = [mixtures.describe_scene(number) for number in range(600)]
    counts = Counter(len(set(fact["talkers"])) for fact in facts)
    assert [counts[n] / 600 for n in (2, 3, 4)] == pytest.approx(settings.talkers, abs=0.06)
    assert {name for fact in facts for name in fact["talkers"]} == index.splits["test"].speakers
    for number, fact in enumerate(facts[:20]):
        example = mixtures[number]
        unseen = example.mixture - example.reverberant.sum(0)
        assert (unseen.std() > 0.01) == (len(fact["talkers"]) > 2)
        if len(fact["talkers"]) == 3:
            others = torch.cat([example.reverberant[1], unseen])
            assert fact["ratio_db"][0] == pytest.approx(
                compute_ratio_db(example.dry[0], others), abs=1e-3
            )


def test_rirs_noise_and_degradations_use_independent_streams(corpus):
    plain = DynamicMixingDataset(*corpus.open_data(), 0)
    busy = DynamicMixingDataset(*corpus.open_data(**BUSY), 0)
    for number in range(10):
        talkers = [talker._replace(rir=None) for talker in busy.get_scene(number).talkers]
        assert talkers == plain.get_scene(number).talkers


@pytest.mark.parametrize("condition", get_args(Condition))
def test_degradation_changes_both_videos_and_no_audio(corpus, condition):
    for file in corpus.root.glob("*/*.npy"):
        np.save(file, np.random.default_rng(0).integers(256, size=(12, 96, 96), dtype=np.uint8))
    index, settings = corpus.open_data()
    always = corpus.build_settings(damage={condition: 1})
    for clean, damaged in (
        (
            EvaluationDataset(index, settings, "test"),
            EvaluationDataset(index, settings, "test", condition),
        ),
        (DynamicMixingDataset(index, settings, 0), DynamicMixingDataset(index, always, 0)),
    ):
        before, after = clean[2], damaged[2]
        assert not any(map(torch.equal, before.lips, after.lips))
        assert are_equal(before, after._replace(lips=before.lips))
        assert are_equal(after, damaged[2])
        assert are_equal(before, clean[2])
