"""Builds the content-addressed stages of a configuration."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.errors import BadInput
from ...search_spaces.paths import TEST_SETS
from ...search_spaces.study import Study
from ...trainables.common.user_code import report_user_errors
from ...trainables.data.indexing.index import DataIndex, get_index_key
from ...trainables.data.settings import Split
from ...trainables.evaluation.exchange import ExportedTestSet, hash_estimates
from ...trainables.metrics.own import list_metric_modules
from ...trainables.recipe import Recipe, Training, build_task, build_upstream
from ...trainables.task import get_start_weights
from ...trainables.training.plugin_check import check_plugins
from ...trainables.training.trainer import count_steps_per_epoch
from ..storage.download_cache import download_remote_paths
from ..storage.filesystem import S3_SCHEME
from ..storage.hashing import hash_json
from ..storage.stage_store import (
    DEFAULT_TEST_SET,
    EVALUATE,
    SHOWCASE,
    NamedTestSet,
    Stage,
    StageStore,
)
from ..storage.study_store import StudyStore
from ..storage.uris import open_file_system
from ..storage.work_directory import WorkDirectory, check_format_version
from .config import Configuration
from .data_indexes import DataIndexCache, prefix_test_set_errors
from .fingerprint import (
    FingerprintRegistry,
    compute_checkout_digest,
    compute_scoring_fingerprint,
    list_model_plugin_modules,
)
from .hashed_settings import iter_files, select_hashed_settings, select_hashed_training_settings
from .model_limits import enforce_model_limits
from .source_hashing import hash_user_sources
from .start_study import StartResolver

if TYPE_CHECKING:
    from ..storage.s3 import S3FileSystem


class StudyStorage:
    """The stage store and the study store of one study."""

    def __init__(self, study: Study, work_directory: WorkDirectory) -> None:
        self.uri = study.storage or str(work_directory.store)
        files, self._s3 = open_file_system(self.uri), None
        self.shared_s3: S3FileSystem | None = None
        """An uncached file system without retries if the storage is S3, for state that other
        machines write.
        """
        if self.uri.startswith(S3_SCHEME):
            from ..storage import s3

            self._s3 = s3.S3FileSystem(self.uri)
            files = s3.CachingFileSystem(self._s3)
            self.shared_s3 = s3.S3FileSystem(self.uri)
        check_format_version(files)
        self.store = StageStore(files)
        self.study_store = StudyStore(
            work_directory.get_study_directory(study.name), files if self.shared_s3 else None
        )

    @property
    def uncached_study_store(self) -> StudyStore:
        """The study store without a cache or retries, for logs and for other commands' writes."""
        return StudyStore(self.study_store.directory, self.shared_s3)

    def set_retry_timeout(self, timeout_seconds: float) -> None:
        """Set the S3 retry timeout to `timeout_seconds`.

        Call this after the first successful request, so that an invalid URI fails immediately.
        """
        if self._s3:
            self._s3.timeout_seconds = timeout_seconds


class StageBuilder:
    """Builds the stages of a study, and holds its storage, data indexes and code fingerprints."""

    def __init__(
        self, study: Study, work_directory: WorkDirectory, on_code_change: str | None
    ) -> None:
        self.study, self.work_directory = study, work_directory
        self.storage = StudyStorage(study, work_directory)
        self.store, self.study_store = self.storage.store, self.storage.study_store
        self.fingerprints = FingerprintRegistry(self.study_store, self.store, on_code_change)
        self.base = Configuration.from_preset(study.recipe, study.preset, study.settings)
        self.indexes = DataIndexCache(work_directory.cache)
        self.test_sets = [NamedTestSet(*item) for item in study.test_sets.items()] or [
            DEFAULT_TEST_SET
        ]
        self.resolve_start = StartResolver(study.name, work_directory).resolve_config
        self._checked: set[object] = set()
        self._estimates_digests: dict[tuple[str, str], str] = {}
        self._metric_dependencies: dict[object, FlatConfig] = {}
        self.input_files: dict[tuple[str, str], None] = {}  # (key, path), of all built stages
        self.batch_sizes: set[int] = set()  # of all built stages; the worker count must divide them

    def get_index(self, config: Configuration) -> DataIndex:
        return self.indexes.get_data(config).index

    def get_split_identity(self, config: Configuration, split: Split) -> dict[str, Any]:
        return self.indexes.get_data(config).get_split_identity(split)

    def check_comparable(
        self,
        base: Configuration,
        config: Configuration,
        keys: Iterable[str],
        splits: Sequence[Split],
    ) -> None:
        """Raise BadInput if `config`, which sets `keys`, is scored differently from `base`."""

        def get_scoring_inputs(config: Configuration) -> object:
            return config.evaluate.model_dump(), [
                self.indexes.get_data(config, test_set).get_split_identity(split)
                for split in splits
                for test_set in (self.test_sets if split == "test" else [DEFAULT_TEST_SET])
            ]

        if get_scoring_inputs(config) != get_scoring_inputs(base):
            keys = [key for key in keys if key.startswith(("data.", "evaluate."))]
            raise BadInput(
                f"{', '.join(keys)} changes which clips are scored or how, so the scores would "
                f"not be comparable; use data.training or {TEST_SETS}, or run a study for each "
                "value"
            )

    def build_training_stages(
        self, config: Configuration, points: Sequence[FlatConfig], seed: int, label: str
    ) -> tuple[Stage, ...]:
        """Return the chain of trainings that serves all post-hoc configurations in `points`."""
        config = self.resolve_start(select_longest_chain_config(config, points))
        self.input_files |= dict.fromkeys(iter_files(config.values, config.file_keys))
        stages: list[Stage] = []
        for training in config.trainings:
            self._check_training(config.trainings[: len(stages) + 1], config)
            self.batch_sizes.add(training.settings.train.batch_size)
            accepted = self.fingerprints.get_accepted(config.recipe_name, training)
            spec = {
                "task": training.task.get_id(),
                "settings": select_hashed_training_settings(
                    training.settings, accepted.added_defaults
                ),
                "code": accepted.fingerprint,
                "seed": seed,
                "train": self.get_split_identity(config, "train"),
                "validation": self.get_split_identity(config, "validation"),
                **self.get_metric_dependencies(
                    config, {training.settings.train.monitor} - {"loss"}, "validation"
                ),
            }
            stages.append(self._build_stage(training.kind, spec, stages, config, label))
        return tuple(stages)

    def select_hashed_values(self, config: Configuration, values: FlatConfig) -> FlatConfig:
        added_defaults: FlatConfig = {}
        for training in config.trainings:
            added_defaults |= self.fingerprints.get_accepted(
                config.recipe_name, training
            ).added_defaults
        return select_hashed_settings(
            download_remote_paths(values), added_defaults, config.file_keys
        )

    def build_validation_stage(
        self,
        config: Configuration,
        points: Sequence[FlatConfig],
        metrics: Sequence[str],
        seed: int,
        label: str,
    ) -> Stage:
        """Return the stage that scores each post-hoc configuration in `points` on validation."""
        spec = self._build_scoring_spec(config, points, "validation", DEFAULT_TEST_SET) | {
            "metrics": sorted(metrics)
        }
        spec |= self.get_metric_dependencies(config, metrics, "validation")
        config = select_longest_chain_config(config, points)
        return self._build_stage(
            EVALUATE, spec, self.build_training_stages(config, [{}], seed, label), config, label
        )

    def check_testable(self, config: Configuration) -> None:
        for test_set in self.test_sets:
            self.get_metric_dependencies(config, config.evaluate.metrics, "test", test_set)
            paths = {f"{TEST_SETS}.{test_set.name}.{k}": v for k, v in test_set.values.items()}
            self.input_files |= dict.fromkeys(iter_files(paths, {}))
        self.get_index(config).check_has_pixels("evaluate.conditions", config.evaluate.conditions)

    def build_test_stages(self, config: Configuration, seed: int, label: str) -> list[Stage]:
        """Return an evaluation for each test set. Only the first has the video conditions."""
        chain, stages = self.build_training_stages(config, [{}], seed, label), []
        for test_set in self.test_sets:
            spec = self._build_scoring_spec(config, [{}], "test", test_set)
            spec |= self._build_metrics_spec(config, test_set)
            spec["conditions"] = [] if stages else sorted(config.evaluate.conditions)
            stages.append(self._build_stage(EVALUATE, spec, chain, config, label, test_set))
        return stages

    def build_untrained_stage(
        self, directory: str | None, test_set: NamedTestSet, label: str
    ) -> Stage:
        """Return the evaluation of the estimates in `directory`, or with None of the mixtures."""
        data, config = self.indexes.get_data(self.base, test_set), self.base
        if directory and (directory, test_set.name) not in self._estimates_digests:
            local_directory = Path(download_remote_paths({"estimates": directory})["estimates"])
            files = ExportedTestSet(*data).find_estimates(
                local_directory, self.work_directory.cache
            )
            self._estimates_digests[directory, test_set.name] = hash_estimates(files)
            self.input_files["estimates", directory] = None
        spec = self._build_metrics_spec(config, test_set) | {
            "split": "test",
            "data": data.get_split_identity("test"),
            "reference": config.evaluate.reference,
            "points": [{}],
            "estimates": directory and self._estimates_digests[directory, test_set.name],
            "code": compute_scoring_fingerprint(None, ()),
        }
        stage = self._build_stage(EVALUATE, spec, (), config, label, test_set)
        return replace(stage, estimates=directory, checkout_digest=None)

    def build_showcase_stage(
        self, config: Configuration, test: Stage, clips: dict[str, list[int]]
    ) -> Stage:
        spec = self._build_scoring_spec(config, [{}], "test", test.test_set) | {"clips": clips}
        return replace(test, kind=SHOWCASE, spec=spec)

    def get_metric_dependencies(
        self,
        config: Configuration,
        metrics: Iterable[str],
        split: Split,
        test_set: NamedTestSet = DEFAULT_TEST_SET,
    ) -> FlatConfig:
        """Return the identities of the models, transcripts and user code that `metrics` depend on.

        Raises BadInput for a metric that cannot be computed on `split`.
        """
        names, evaluate = sorted(metrics), config.evaluate
        index, data = self.indexes.get_data(config, test_set)
        key = evaluate, get_index_key(data), split, *names
        if key not in self._metric_dependencies:
            with prefix_test_set_errors(test_set):
                evaluate.check_metrics(names, index.describe_data(data), split)
            texts = index.splits[split].text_fingerprint
            self._metric_dependencies[key] = evaluate.get_dependencies(
                names, texts
            ) | hash_user_sources(list_metric_modules(names))
        return {"judges": self._metric_dependencies[key]} if self._metric_dependencies[key] else {}

    def _check_training(self, chain: Sequence[Training], config: Configuration) -> None:
        """Raise BadInput if the last training of `chain` could not start."""
        training = chain[-1]
        key = training.task, training.settings.model_dump_json(), get_index_key(config.data)
        if config.data not in self._checked:
            self.indexes.check_training_data(config, self.test_sets)
            self._checked.add(config.data)
        if key not in self._checked:
            index = self.get_index(config)
            with report_user_errors("the model does not build"), enforce_model_limits():
                training.task.check(training.settings, index)
                if get_start_weights(training.settings):
                    build_task(training, build_upstream(chain))
                train = training.settings.train
                check_plugins(chain, train.epochs * count_steps_per_epoch(train, index))
            self._checked.add(key)

    def _build_metrics_spec(self, config: Configuration, test_set: NamedTestSet) -> dict[str, Any]:
        metrics = config.evaluate.metrics
        dependencies = self.get_metric_dependencies(config, metrics, "test", test_set)
        return {"metrics": sorted({*metrics, "si_snri"}), **dependencies}

    def _build_scoring_spec(
        self,
        config: Configuration,
        points: Sequence[FlatConfig],
        split: Split,
        test_set: NamedTestSet,
    ) -> dict[str, Any]:
        keys = [key for key in config.values if config.is_post_hoc(key)]
        tasks = tuple(training.task for training in config.trainings)
        spec = {
            "split": split,
            "data": self.indexes.get_data(config, test_set).get_split_identity(split),
            "reference": config.evaluate.reference,
            "points": [config.apply_overrides(point).select_values(keys) for point in points],
            "code": compute_scoring_fingerprint(config.recipe_name, tasks),
        }
        if digest := compute_checkout_digest(config.trainings):
            spec["checkout"] = digest
        if plugins := list_model_plugin_modules(config.trainings):
            spec["plugins"] = hash_json(hash_user_sources(plugins))
        # Two recipes may share their trainings and differ in post-processing.
        if type(config.recipe).finish is not Recipe.finish:
            spec["finish"] = config.recipe.finish.__qualname__
        return spec

    def _build_stage(
        self,
        kind: str,
        spec: dict[str, Any],
        upstream: Sequence[Stage],
        config: Configuration,
        label: str,
        test_set: NamedTestSet = DEFAULT_TEST_SET,
    ) -> Stage:
        return Stage(
            kind,
            spec,
            tuple(upstream),
            config.recipe_name,
            self.resolve_start(config).raw_values,
            label,
            test_set,
            checkout_digest=compute_checkout_digest(config.trainings),
        )


def select_longest_chain_config(
    config: Configuration, points: Sequence[FlatConfig]
) -> Configuration:
    """Return `config` with the entry of `points` that needs the most training stages.

    For example, `fusion.alpha=0` skips `refine`.
    """
    return max((config.apply_overrides(point) for point in points), key=lambda c: len(c.trainings))
