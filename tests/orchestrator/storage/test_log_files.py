import random

from avsweep.orchestrator.storage.filesystem import LocalFileSystem
from avsweep.orchestrator.storage.log_files import (
    HEAD_CHARACTERS,
    TAIL_CHARACTERS,
    BoundedText,
    LogAppender,
    read_log,
)


def test_log_keeps_its_start_and_end_and_a_reader_misses_only_the_omitted_part(tmp_path):
    files, generator, stream = LocalFileSystem(tmp_path), random.Random(0), ""
    appender = LogAppender(files, lambda names: None)
    for size in (10, 99_000, 5000, 450_000, 30, 900_000, 7):
        offset, text = len(stream), "".join(generator.choices("aé文\n", k=size))
        stream += text
        appender.append("a.log", BoundedText.parse(text))
        appender.flush()
        log = read_log(files, "a.log")
        assert len(log) == len(stream) and log.head == stream[:HEAD_CHARACTERS]
        assert log.tail == stream[HEAD_CHARACTERS:][-TAIL_CHARACTERS:]
        omitted_count = size - TAIL_CHARACTERS
        omission = f"\n[{omitted_count} characters omitted]\n" * (omitted_count > 0)
        assert log.read_from(offset) == omission + text[-TAIL_CHARACTERS:]
    appender.close()
    assert len((tmp_path / "a.log").read_text()) < HEAD_CHARACTERS + TAIL_CHARACTERS + 100


def test_text_is_kept_while_the_storage_fails(tmp_path):
    (tmp_path / "root").touch()
    appender = LogAppender(LocalFileSystem(tmp_path / "root"), lambda names: None)
    appender.append("a.log", BoundedText.parse("first\n"))
    appender.flush()
    (tmp_path / "root").unlink()
    appender.append("a.log", BoundedText.parse("second\n"))
    appender.close()
    assert (tmp_path / "root/a.log").read_text() == "first\nsecond\n"
