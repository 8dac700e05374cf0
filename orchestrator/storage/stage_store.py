"""Stages, and the store that has a directory of outputs for each stage id."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from .filesystem import FileSystem, StorageError
from .hashing import hash_json

EVALUATE = "evaluate"
SHOWCASE = "showcase"

CHECKPOINT = "checkpoint.pt"
WEIGHTS = "best.pt"
SCORES = "scores.parquet"
AUDIO_SAMPLES = "listening.npz"
EMBEDDINGS = "embeddings.parquet"
ERROR = "error.txt"
STALL = "stall.txt"
LOG = "output.log"
VALIDATION_CLIP = "validation.npy"
MARKER = "done.json"
IDENTITY = "stage.json"
HISTORY = "history.json"
VERSIONS = "versions.json"

_VISIBILITY_TIMEOUT_SECONDS = 90  # NFS caches attributes for up to 60 s


class NamedTestSet(NamedTuple):
    """An entry of `evaluate.test_sets`."""

    name: str
    values: dict[str, Any]


DEFAULT_TEST_SET = NamedTestSet("", {})  # the test split of a study without named test sets


@dataclass(frozen=True, eq=False)
class Stage:
    """A training, an evaluation or a showcase. It is plain data, and needs no torch to unpickle."""

    kind: str
    spec: dict[str, Any]  # all its inputs
    upstream: tuple[Stage, ...]  # the chain of trainings before it, in order

    # These let a worker locate the inputs, and are not part of the id.
    recipe: str
    values: dict[str, Any] = field(repr=False)
    label: str
    test_set: NamedTestSet = DEFAULT_TEST_SET
    estimates: str | None = None  # the directory that an evaluation without a model reads
    checkout_digest: str | None = None  # of the external code that the driver planned with

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {"kind": self.kind, "upstream": [stage.id for stage in self.upstream], **self.spec}

    @cached_property
    def id(self) -> str:
        return hash_json(self.identity)

    @property
    def directory(self) -> str:
        return f"{self.kind}/{self.id}"

    @property
    def is_training(self) -> bool:
        return self.kind not in (EVALUATE, SHOWCASE)

    @property
    def epochs(self) -> int:
        """The number of history rows. A training with `epochs: 0` still has one validation."""
        return max(1, self.spec["settings"]["train"]["epochs"]) if self.is_training else 0

    @property
    def title(self) -> str:
        activity = f"{self.kind} {self.test_set.name}".rstrip()
        return self.label if self.kind == "train" else f"{self.label} ({activity})"

    def iter_shorter_stages(self) -> Iterator[Stage]:
        """Yield the trainings that differ only in having fewer epochs, longest first."""
        settings = self.spec["settings"]
        # Other schedules depend on the epoch count.
        if settings["train"]["schedule"] in ("constant", "plateau"):
            for epochs in range(self.epochs - 1, 0, -1):
                changed = settings | {"train": settings["train"] | {"epochs": epochs}}
                yield replace(self, spec=self.spec | {"settings": changed})


def find_common_prefix(chains: Iterable[tuple[Stage, ...]]) -> tuple[Stage, ...]:
    # An id includes its upstream ids, so chains that differ once differ from there on.
    columns = zip(*chains, strict=False)
    return tuple(stages[0] for stages in columns if len({stage.id for stage in stages}) == 1)


def _get_steps_name(stage: Stage, epoch: int) -> str:
    return f"{stage.directory}/steps/{epoch}.jsonl"


class StageStatus(NamedTuple):
    """The progress of a stage."""

    done: bool
    diverged: str | None
    history: list[dict[str, float]]


class StageStore:
    """The outputs of stages.

    The completion marker is written last, and alone marks a stage as done.
    """

    def __init__(self, files: FileSystem) -> None:
        self.files = files

    def get_uri(self, stage: Stage, name: str) -> str:
        return self.files.get_uri(f"{stage.directory}/{name}")

    def has_artifact(self, stage: Stage, name: str) -> bool:
        return self.files.exists(f"{stage.directory}/{name}")

    def read_artifact(self, stage: Stage, name: str) -> bytes:
        content = self.files.read(f"{stage.directory}/{name}")
        if content is None:
            raise FileNotFoundError(self.get_uri(stage, name))
        return content

    def write_artifact(self, stage: Stage, name: str, content: bytes) -> None:
        self.files.write(f"{stage.directory}/{name}", content)

    def delete_artifact(self, stage: Stage, name: str) -> None:
        if self.has_artifact(stage, name):
            self.files.delete([f"{stage.directory}/{name}"])

    def invalidate_cache(self, stages: Iterable[Stage]) -> None:
        """Discard cached metadata of `stages` and their upstream, after a worker's writes."""
        for stage in stages:
            for dependency in (*stage.upstream, stage):
                self.files.invalidate_cache(dependency.directory)

    def wait_until_visible(self, stage: Stage, is_visible: Callable[[], object]) -> None:
        """Wait until `is_visible` sees a worker's write to `stage`, possibly from another node."""
        deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
        self.files.refresh_directory(stage.directory)
        while not is_visible():
            if time.monotonic() > deadline:
                raise StorageError(
                    f"a worker's write to {self.files.get_uri(stage.directory)} is not visible "
                    f"after {_VISIBILITY_TIMEOUT_SECONDS} s"
                )
            time.sleep(0.2)
            self.files.refresh_directory(stage.directory)

    def begin_stage(self, stage: Stage, versions: dict[str, str]) -> None:
        """Prepare the directory of `stage`, and add `versions` to its recorded ones."""
        self.write_identity(stage)
        if versions not in (stored_versions := self.read_versions(stage)):
            self.files.write_json(f"{stage.directory}/{VERSIONS}", [*stored_versions, versions])
        self.delete_artifact(stage, ERROR)
        self.delete_artifact(stage, MARKER)  # of a training whose weights were deleted

    def write_identity(self, stage: Stage) -> None:
        self.files.write_json(f"{stage.directory}/{IDENTITY}", stage.identity)

    def read_versions(self, stage: Stage) -> list[dict[str, str]]:
        return self.files.read_json(f"{stage.directory}/{VERSIONS}", [], ignore_damage=True)

    def mark_done(self, stage: Stage, result: dict[str, Any]) -> None:
        self.files.write_json(f"{stage.directory}/{MARKER}", result)

    def mark_diverged(self, stage: Stage, reason: str) -> None:
        """Mark `stage` as done without a result. The same seed would diverge again."""
        self.mark_done(stage, {"diverged": reason})

    def read_result(self, stage: Stage) -> dict[str, Any] | None:
        return self.files.read_json(f"{stage.directory}/{MARKER}")

    def is_done(self, stage: Stage) -> bool:
        """Return whether `stage` has its marker and, unless it diverged, any weights."""
        if not self.has_artifact(stage, MARKER):
            return False
        return (
            not stage.is_training
            or self.has_artifact(stage, WEIGHTS)
            or bool(self._read_divergence(stage))
        )

    def has_lost_weights(self, stage: Stage) -> bool:
        return self.has_artifact(stage, MARKER) and not self.is_done(stage)

    def get_status(self, stage: Stage) -> StageStatus:
        if not stage.is_training:
            return StageStatus(self.is_done(stage), None, [])
        return StageStatus(
            self.is_done(stage), self._read_divergence(stage), self.read_history(stage)
        )

    def _read_divergence(self, stage: Stage) -> str | None:
        return (self.read_result(stage) or {}).get("diverged")

    def find_divergence(self, stage: Stage) -> str | None:
        """Return why `stage` or an upstream training diverged, or None."""
        results = (self.read_result(dependency) or {} for dependency in (*stage.upstream, stage))
        return next((result["diverged"] for result in results if "diverged" in result), None)

    def read_history(self, stage: Stage) -> list[dict[str, float]]:
        return self.files.read_json(f"{stage.directory}/{HISTORY}", [])

    def write_history(self, stage: Stage, history: list[dict[str, float]]) -> None:
        self.files.write_json(f"{stage.directory}/{HISTORY}", history)

    def read_step_records(self, stage: Stage, epoch: int) -> list[dict[str, Any]]:
        """Return the metrics of the logged steps of `epoch`. A damaged file has none."""
        with suppress(ValueError):
            return list(
                map(
                    json.loads, (self.files.read(_get_steps_name(stage, epoch)) or b"").splitlines()
                )
            )
        return []

    def write_step_records(
        self, stage: Stage, epoch: int, records: Sequence[Mapping[str, Any]]
    ) -> None:
        if records:
            lines = "".join(f"{json.dumps(record)}\n" for record in records)
            self.files.write(_get_steps_name(stage, epoch), lines.encode())

    def write_error(self, stage: Stage, text: str) -> None:
        self.write_artifact(stage, ERROR, text.encode(errors="backslashreplace"))

    def find_error(self, stage: Stage) -> str | None:
        """Return the first line of the last error of `stage` or an upstream training, or None."""
        for dependency in (*stage.upstream, stage):
            if not self.is_done(dependency) and (
                text := self.files.read(f"{dependency.directory}/{ERROR}")
            ):
                return text.decode().partition("\n")[0]
        return None

    def prepare_resume(self, stage: Stage) -> bytes | None:
        """Return the checkpoint of `stage`, or None.

        If it has none, that of its longest shorter training is copied, with its step metrics.
        """
        if (checkpoint := self.files.read(f"{stage.directory}/{CHECKPOINT}")) is not None:
            return checkpoint
        shorter_stages = list(stage.iter_shorter_stages())
        started_ids = self.files.list_directories(stage.kind) if shorter_stages else ()
        for other in (other for other in shorter_stages if other.id in started_ids):
            if checkpoint := self.files.read(f"{other.directory}/{CHECKPOINT}"):
                for epoch in range(1, other.epochs + 1):
                    self.write_step_records(stage, epoch, self.read_step_records(other, epoch))
                self.write_artifact(stage, CHECKPOINT, checkpoint)
                return checkpoint
        return None

    def find_training_by_fingerprint(
        self, kind: str, task: str, fingerprint: str
    ) -> dict[str, Any] | None:
        """Return the `stage.json` of any started training of `task` with `fingerprint`, or None."""
        for directory in (f"{kind}/{name}" for name in sorted(self.files.list_directories(kind))):
            identity = self.files.read_json(f"{directory}/{IDENTITY}", {}, ignore_damage=True)
            is_match = (identity.get("task"), identity.get("code")) == (task, fingerprint)
            if is_match and self.files.exists(f"{directory}/{HISTORY}"):
                return identity
        return None
