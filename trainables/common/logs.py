"""The `avsweep` logger, and the redaction of credentials from messages."""

import logging
import os
import re
import sys
from typing import override

_SECRET_VARIABLE = re.compile(r"(?i)(TOKEN|SECRET|PASSWORD|PASSWD|(^|_)KEY(_ID)?|APIKEY)$")
_MIN_SECRET_LENGTH = 8  # a placeholder such as `test` would redact ordinary words
_URI_CREDENTIALS = re.compile(r"(?<=://)[^\s:/@]*:(?!\d+/)[^\s@]*@")


def redact_secrets(text: str) -> str:
    """Return `text` with credentials from the environment and in URIs replaced by `***`."""
    for name, secret in list(os.environ.items()):
        if len(secret) >= _MIN_SECRET_LENGTH and _SECRET_VARIABLE.search(name):
            text = text.replace(secret, "***")
    return _URI_CREDENTIALS.sub("***@", text)


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which a live progress display replaces."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        print(redact_secrets(self.format(record)), file=sys.stderr, flush=True)


# As in Optuna, progress is shown without any configuration, and independently of the root logger.
logger = logging.getLogger("avsweep")
logger.addHandler(_StderrHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False
