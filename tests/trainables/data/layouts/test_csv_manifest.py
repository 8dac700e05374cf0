import numpy as np
import pytest

from avsweep.trainables.data.datasets import EvaluationDataset

HEADER = "audio,video,speaker"


def list_rows(corpus):
    names = sorted(p.relative_to(corpus.root).with_suffix("") for p in corpus.root.glob("*/*.wav"))
    return [f"{name}.wav,{name}.npy,{name.parent}" for name in names]


def write_manifest(corpus, content, name="清单 1.csv"):
    path = corpus.root / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


SAVED_AS = {
    "plain": lambda text: text,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "classic mac": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "blank rows and columns": lambda text: text.replace("\n", ",,\n") + ",,,,\n\n",
    "backslashes": lambda text: text.replace("/", "\\"),
    "header": lambda text: text.replace(HEADER, 'My clips\n\n"Audio", VIDEO ,Speaker'),
    "row order": lambda text: "\n".join([HEADER, *text.splitlines()[:0:-1]]),
}


def test_manifest_matches_corpus_in_any_csv_dialect(corpus):
    corpus.add_clip("说话人 7/a b")
    text = "\n".join([HEADER, *list_rows(corpus), ""])
    for form, save in SAVED_AS.items():
        assert (
            corpus.get_identities(path=write_manifest(corpus, save(text)))
            == corpus.get_identities()
        ), form


def test_paths_are_relative_to_the_manifest_or_absolute(corpus):
    lines = [f"../corpus/{row}".replace(",s", f",{corpus.root}/s", 1) for row in list_rows(corpus)]
    path = write_manifest(corpus.create_sibling("lists"), "\n".join([HEADER, *lines]))
    assert corpus.get_identities(path=path) == corpus.get_identities()


def write_manifest_with_splits(corpus, splits):
    lines = [f'{row},{splits[int(row[1])]},"say, {row[:5]}"' for row in list_rows(corpus)]
    return write_manifest(corpus, "\n".join([f"{HEADER},split,text", *lines]))


def test_manifest_gives_splits_and_texts(corpus):
    path = write_manifest_with_splits(corpus, ["Train", "train", "val", "dev", "TEST", "test"])
    index, settings = corpus.open_data(path=path)
    assert [sorted(split.speakers) for split in index.splits.values()] == [
        ["s0", "s1"],
        ["s2", "s3"],
        ["s4", "s5"],
    ]
    scene = EvaluationDataset(index, settings, "test").describe_scene(0)
    assert scene["texts"] == [f"say, {name}" for name in scene["name"].split(" + ")]


def test_split_that_the_manifest_lacks_is_held_out_of_training(corpus):
    splits = corpus.build_index(
        path=write_manifest_with_splits(corpus, ["train"] * 4 + ["test"] * 2)
    ).splits
    assert splits["test"].speakers == {"s4", "s5"}
    assert splits["train"].speakers ^ splits["validation"].speakers == {"s0", "s1", "s2", "s3"}


def test_speaker_in_training_and_test_needs_split_by_utterance(empty):
    corpus = empty.add_speakers(2, 3)
    lines = [f"{row},{['train', 'validation', 'test'][int(row[4])]}" for row in list_rows(corpus)]
    path = write_manifest(corpus, "\n".join([f"{HEADER},split", *lines]))
    assert "also training speakers" in corpus.get_error_message(path=path)
    assert corpus.describe_data(path=path, split_by="utterance")["test_speakers_seen"]


def test_all_manifest_errors_are_listed_with_lines(corpus):
    lines = [f"{row},train" for row in list_rows(corpus)]
    lines[0] = "s0/c0.wav,,s0,train"
    lines[1] = "s0/c1.wav,s0/c1.npy,s0,holdout"
    lines[3] = lines[2]
    lines[4] = "s2/gone.wav,s2/c0.npy,s2,train"
    lines[5] = "s2/c1.wav,s2/c1.npy,S2,train"
    lines[6] = "s3/c0.wav,s3/c0.npy,6.36032E+18,train"
    lines[7] += ",one more"
    lines[8] = "s4/c0.wav,s4/c0.npy,s4,"
    lines[11] = '"' + lines[11]
    message = corpus.get_error_message(
        path=write_manifest(corpus, "\n".join([f"{HEADER},split", *lines]))
    )
    for expected in (
        "line 2: has no video",
        "line 3: split must be train, validation or test, got 'holdout'",
        "line 5: repeats the audio of line 4",
        "s2/gone.wav: is missing",
        "line 7: the speaker 'S2' is spelled 's2' above",
        "line 8: the speaker 6.36032E+18 is a number that a spreadsheet has rounded",
        "line 9: has more cells",
        "has no split for",
        "line 13: has unbalanced quotes",
    ):
        assert expected in message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", f"{HEADER}\n录音文件.wav,a.npy,a".encode("gbk"), "save it as UTF-8"),
        ("a.csv", HEADER.encode("utf-16"), "save it as UTF-8"),
        ("a.csv", "wav,mp4,speaker", "needs a header row with the columns audio, video, speaker"),
        ("a.csv", HEADER, "lists no clips"),
        ("a.xlsx", b"PK", "nor a CSV manifest"),
    ],
)
def test_non_manifest_file_is_one_error(empty, name, content, cause):
    heading, message = empty.get_error_message(
        path=write_manifest(empty, content, name)
    ).splitlines()
    assert heading == "The data has 1 error:"
    assert name in message
    assert cause in message


def test_transcripts_give_texts_and_leave_the_identity_alone(corpus):
    corpus.add_clip("s0/deep/down")
    before = corpus.get_identities()
    assert not any(corpus.describe_data()["transcribed"].values())
    lines = [f"s{n};{name};第{n}句" for n in range(6) for name in ("c0", "c1.wav", "deep\\down")]
    write_manifest(corpus, "\r\n".join(["\ufeffSpeaker;Utterance;Text", *lines]), "Transcripts.CSV")
    assert corpus.get_identities() == before
    assert all(corpus.describe_data()["transcribed"].values())
    splits = corpus.build_index().splits
    assert all(c.text == f"第{c.speaker[1]}句" for split in splits.values() for c in split.clips)

    write_manifest(
        corpus, "\n".join(["speaker;utterance;text", *lines]).replace("句", "次"), "Transcripts.CSV"
    )
    assert corpus.build_index().splits["test"].text_fingerprint != splits["test"].text_fingerprint


def test_transcript_may_use_unambiguous_short_name(corpus):
    for name in ("s0/talk/00007", "s0/a/same", "s0/b/same"):
        corpus.add_clip(name)
    write_manifest(
        corpus, "speaker,utterance,text\ns0,7,no\xa0zeros\ns0,same,whose?", "transcripts.csv"
    )
    clips = [clip for split in corpus.build_index().splits.values() for clip in split.clips]
    assert {c.audio.name: c.text for c in clips if c.text} == {"s0/talk/00007": "no zeros"}


def test_trimmed_clip_has_no_text(empty):
    for speaker, frames in enumerate((6, 12)):
        for clip in range(3):
            empty.add_clip(f"s{speaker}/c{clip}", frames)
    write_manifest(
        empty, "\n".join([f"{HEADER},text", *(f"{row},words" for row in list_rows(empty))]), "m.csv"
    )
    mixtures = EvaluationDataset(
        *empty.open_data(path=str(empty.root / "m.csv"), split_by="utterance"), "test"
    )
    scene = mixtures.describe_scene(0)
    assert dict(zip(scene["speakers"], scene["texts"], strict=True)) == {"s0": "words", "s1": None}
    (whole,) = mixtures.iter_enrolment_clips("s1")
    assert np.shape(whole) == (12 * 640,)
