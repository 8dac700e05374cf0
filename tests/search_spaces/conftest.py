import pytest

from avsweep.search_spaces.loader import load_study

HEAD = "recipe: gaanet\ndata: {path: corpus}\n"


@pytest.fixture
def load(tmp_path):
    def load_text(text, *overrides, encoding="utf-8", head=HEAD):
        (tmp_path / "study.yaml").write_bytes((head + text).encode(encoding))
        return load_study(tmp_path / "study.yaml", overrides)

    return load_text
