import logging

from avsweep.trainables.common.logs import logger


def test_messages_go_to_stderr_without_credentials(capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    logger.info("100% of hf_0123456789 at https://me:password@host")
    assert capsys.readouterr() == ("", "100% of *** at https://***@host\n")


def test_level_of_avsweep_logger_filters_progress(capsys, caplog):
    with caplog.at_level(logging.WARNING, "avsweep"):
        logger.info("progress")
        logger.warning("warning")
    assert capsys.readouterr().err == "warning\n"
