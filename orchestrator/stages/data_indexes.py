"""The data indexes of a study's configurations and test sets."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.errors import BadInput, prefix_errors
from ...search_spaces.paths import TEST_SETS
from ...trainables.data.indexing.index import DataIndex, build_data_index, get_index_key
from ...trainables.data.indexing.named_test_sets import build_test_set_index
from ...trainables.data.settings import DataSettings, Split, TestSetData
from ..storage.stage_store import DEFAULT_TEST_SET, NamedTestSet
from .config import Configuration


class IndexedData(NamedTuple):
    index: DataIndex  # pyright: ignore[reportIncompatibleMethodOverride]
    settings: DataSettings

    def get_split_identity(self, split: Split) -> dict[str, Any]:
        return self.index.get_split_identity(self.settings, split)

    def count_test_mixtures(self) -> int:
        return sum(self.index.count_mixtures(self.settings, "test"))


class DataIndexCache:
    """Builds each index once."""

    def __init__(
        self, cache_directory: Path, cached_indexes: Mapping[Hashable, DataIndex] | None = None
    ) -> None:
        self.cache_directory, self.by_key = cache_directory, dict(cached_indexes or {})
        self.sources: list[tuple[str, FlatConfig, NamedTestSet]] = []
        """A recipe's name, its raw values and a test set for each index that was built."""

    def get_data(
        self, config: Configuration, test_set: NamedTestSet = DEFAULT_TEST_SET
    ) -> IndexedData:
        """Return the index and the settings of the data of `config`, tested on `test_set`."""
        base_index = self.get_data(config).index if test_set.values else None
        with prefix_test_set_errors(test_set) if base_index else nullcontext():
            settings, cache = config.get_test_data(*test_set), self.cache_directory
            if (key := get_index_key(settings)) not in self.by_key:
                # The workers of a node start together, and only one needs to read the files.
                with FileLock(cache / "index.lock"):
                    self.by_key[key] = (
                        build_test_set_index(base_index, settings, cache)
                        if base_index and isinstance(settings, TestSetData)
                        else build_data_index(settings, cache)
                    )
                self.sources.append((config.recipe_name, config.raw_values, test_set))
        return IndexedData(self.by_key[key], settings)

    def check_training_data(self, config: Configuration, test_sets: Iterable[NamedTestSet]) -> None:
        """Raise BadInput if training cannot be mixed, or has a held-out room response or noise."""
        index, settings = self.get_data(config)
        train, training = index.select_training_data(settings), settings.apply_training_overrides()
        held_out = [(self.get_data(config, test_set), "test") for test_set in test_sets]
        for data, split in [(self.get_data(config), "validation"), *held_out]:
            split_data = data.index.splits[split]  # pyright: ignore[reportArgumentType]
            for kind, trained, scored in (
                ("rirs", train.rirs, split_data.rirs),
                ("noise", train.noises, split_data.noises),
            ):
                # One directory is partitioned by file name; two directories may share files.
                if getattr(training, kind) == getattr(data.settings, kind):
                    continue
                digests = {file.digest for file in trained}
                if leaked := next((file for file in scored if file.digest in digests), None):
                    raise BadInput(
                        f"{leaked.path}: is used in {split}, and in training from "
                        f"{getattr(training, kind)}; set both `{kind}` to one directory, which is "
                        "then partitioned, or to directories without common files"
                    )


def prefix_test_set_errors(test_set: NamedTestSet) -> AbstractContextManager[None]:
    return prefix_errors(f"{TEST_SETS}.{test_set.name}") if test_set.name else nullcontext()
