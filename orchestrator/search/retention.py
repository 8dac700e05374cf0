"""Deletes the files of finished trials. A paused trial keeps them, since it may be promoted."""

from ..storage.references import get_references_name, read_stage_references
from ..storage.stage_store import CHECKPOINT, WEIGHTS
from ..storage.study_store import Trial
from .state import SearchState


class RetentionPolicy:
    """Deletes the checkpoints and weights of the trials that `keep` does not retain."""

    def __init__(self, search: SearchState) -> None:
        self._search = search
        self._deleted: dict[str, set[int]] = {CHECKPOINT: set(), WEIGHTS: set()}  # trial numbers

    def delete_expired_files(self) -> None:
        search, keep = self._search, self._search.builder.study.keep
        # Pruned trials rank below complete ones, ordered by their epoch count.
        finished = [trial for trial in search.trials if trial.is_finished]
        finished.sort(key=lambda t: (t.objectives[:1], len(t.curve), t.curve[-1:]), reverse=True)
        for name, count in ((CHECKPOINT, keep.checkpoints), (WEIGHTS, keep.weights)):
            if not isinstance(count, int):
                continue
            retained = [
                *finished[:count],
                *(trial for trial in search.trials if not trial.is_finished),
            ]
            in_use = {
                stage.directory
                for trial in retained
                for stage in self._search.list_trainings(trial)
            }
            if pending := [t for t in finished[count:] if t.number not in self._deleted[name]]:
                in_use |= self._get_needed_by_other_studies()
            for trial in pending:
                self._delete_trial_file(trial, name, in_use)

    def _get_needed_by_other_studies(self) -> set[str]:
        builder = self._search.builder
        study_key, references = (
            get_references_name(builder.study, builder.work_directory),
            read_stage_references(builder.store.files),
        )
        return {
            directory
            for name, entry in references.items()
            if name != study_key
            for directory in entry.needed
        }

    def _delete_trial_file(self, trial: Trial, name: str, in_use: set[str]) -> None:
        # A later trial may start from the weights of an upstream stage.
        stages = (
            self._search.list_trainings(trial)[-1:]
            if name == WEIGHTS
            else self._search.list_trainings(trial)
        )
        unused = [stage for stage in stages if stage.directory not in in_use]
        for stage in unused:
            self._search.builder.store.delete_artifact(stage, name)
        if len(unused) == len(stages):
            self._deleted[name].add(trial.number)
