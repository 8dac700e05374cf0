"""The `export-mixtures` command."""

from pathlib import Path

from ...search_spaces.errors import BadInput
from ...search_spaces.paths import TEST_SETS
from ...search_spaces.study import Study
from ...search_spaces.validation import format_unknown_name
from ...trainables.evaluation.exchange import ExportedTestSet
from ..stages.config import Configuration
from ..stages.data_indexes import DataIndexCache
from ..storage.stage_store import NamedTestSet
from ..storage.work_directory import WorkDirectory


def export_test_set(
    study: Study, work_directory: WorkDirectory, name: str | None, out: Path
) -> int:
    """Write the test set `name`, by default the first, into `out`. Return its clip count."""
    if name is not None and name not in study.test_sets:
        if not study.test_sets:
            raise BadInput(f"--test-set is {name!r}, but the study has no {TEST_SETS}")
        raise BadInput(format_unknown_name("test set", name, study.test_sets))
    name = name or next(iter(study.test_sets), "")
    config = Configuration.from_preset(study.recipe, study.preset, study.settings)
    test_set = NamedTestSet(name, study.test_sets.get(name, {}))
    exported = ExportedTestSet(*DataIndexCache(work_directory.cache).get_data(config, test_set))
    try:
        return exported.write_files(out, config.evaluate.reference)
    except OSError as error:
        raise BadInput(f"cannot write to {out}: {error.strerror}") from None
