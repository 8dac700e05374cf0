"""The main loop of `avsweep run`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from ...search_spaces.errors import BadInput
from ...search_spaces.study import Study
from ...trainables.common.logs import logger
from ...trainables.common.user_code import skip_breakpoints
from ..cluster.resources import Cluster, ResourceAllocation
from ..cluster.slurm.job_files import SlurmJobFiles
from ..console.plan import describe_carried_trials, summarize_plan
from ..console.progress import ProgressReporter
from ..errors import Halted
from ..execution.client import SchedulerClient, open_scheduler
from ..execution.messages import SchedulerUpdate
from ..execution.resource_planning import plan_resources
from ..planning.study_plan import StudyPlan, record_stage_references
from ..planning.timing import update_timing
from ..planning.upgrades import record_upgrade
from ..search.state import SearchState
from ..stages.builder import StageBuilder
from ..storage.filesystem import LocalFileSystem, StorageError
from ..storage.lease import hold_lease
from ..storage.references import get_references_name
from ..storage.repair import repair_stages
from ..storage.run_records import TABLE_RUNS_STATE
from ..storage.stage_store import IDENTITY, Stage
from ..storage.study_store import StudyStore, Trial
from ..storage.work_directory import WorkDirectory, write_format_version
from ..tracking.client import MlflowConnection
from ..tracking.experiments import assign_study_id
from ..tracking.run_specs import build_trial_run_spec
from ..tracking.sync import MlflowSynchronizer, TrackingError
from .finalization import finalize_study
from .result import StudyResult
from .study_log import StudyLog


def run_study(
    study: Study,
    work_directory: WorkDirectory,
    on_code_change: str | None,
    address: str | None = None,
    is_verbose: bool = False,
) -> StudyResult:
    """Lock `study` in `work_directory`, run its pending work, and write its report."""
    with open_study_plan(study, work_directory, on_code_change) as plan:
        if address is None:
            # Rejects unsatisfiable resources before any output.
            plan_resources(plan, Cluster.from_local_machine())
        return StudyRunner(plan, address, is_verbose).run()


@contextmanager
def open_study_plan(
    study: Study, work_directory: WorkDirectory, on_code_change: str | None
) -> Iterator[StudyPlan]:
    """Lock `study`, repair its damaged files, and yield its plan."""
    write_format_version(LocalFileSystem(work_directory.root))
    directory = work_directory.get_study_directory(study.name)
    job_files = SlurmJobFiles(directory)
    with StudyStore(directory).acquire_lock(), skip_breakpoints():
        if not job_files.is_current_job():
            if job := job_files.query_active_job():
                raise BadInput(
                    f"{study.name} is already submitted: {job}. Follow it with --address slurm, "
                    f"or stop it with `scancel {job.id}`"
                )
            job_files.forget_job()
        builder = StageBuilder(study, work_directory, on_code_change)
        if isinstance(files := builder.store.files, LocalFileSystem):
            references = files.read_json(
                get_references_name(study, work_directory), {}, ignore_damage=True
            )
            repair_stages(files, references.get("ever", []))
        plan = StudyPlan(builder)
        write_format_version(plan.builder.store.files)
        yield plan


def has_pending_work(plan: StudyPlan) -> bool:
    return bool(_list_pending_searches(plan) or _list_unfinished_stages(plan))


def _list_pending_searches(plan: StudyPlan) -> list[SearchState]:
    return [search for search in plan.searches if search.runnable_count]


def _list_unfinished_stages(plan: StudyPlan) -> list[Stage]:
    store = plan.builder.store
    return [
        s for s in plan.list_table_stages() if not (store.is_done(s) or store.find_divergence(s))
    ]


class StudyRunner:
    """Runs pending searches and stages, and refreshes the plan, until none is left."""

    def __init__(self, plan: StudyPlan, address: str | None, is_verbose: bool) -> None:
        self._plan, self._builder, self._address = plan, plan.builder, address
        study, storage = self._builder.study, self._builder.storage
        self._connection = MlflowConnection(
            self._builder.work_directory, study.tracking, storage.uri
        )
        self._progress, self._log, self._is_verbose = (
            ProgressReporter(plan),
            StudyLog(plan),
            is_verbose,
        )
        self._synchronizer = MlflowSynchronizer(self._connection, study.name, storage.store)
        self._attempted_ids: set[str] = set()
        self._state = "interrupted"  # until the run ends normally

    def run(self) -> StudyResult:
        with self._acquire_study():
            try:
                self._compute_stages()
                self._state = "complete" if self._is_complete() else "failed"
                self._log.append_line(f"The run has ended: {self._state}.")
                self._log.write_pending()
                self._progress.set_final_state(self._state)
                record_stage_references(self._plan, self._state == "complete")
                update_timing(self._plan)
            except BaseException as error:
                self._handle_abort(error)
                raise
            return finalize_study(self._plan, self._synchronizer, self._state)

    @contextmanager
    def _acquire_study(self) -> Iterator[None]:
        builder, storage = self._builder, self._builder.storage
        with ExitStack() as stack:
            if storage.shared_s3:
                stack.enter_context(hold_lease(storage.shared_s3, storage.study_store))
            # Other commands locate the study through this state.
            assign_study_id(builder.study_store, is_shared=storage.shared_s3 is not None)
            self._connection.save_tracking_uri(builder.study_store)
            builder.study_store.write_local_state("storage", {"address": builder.study.storage})
            stack.enter_context(self._log).index_plan()
            storage.set_retry_timeout(60 * builder.study.resources.wait_minutes)
            try:
                yield
            except StorageError as error:
                raise Halted(str(error)) from None

    def _compute_stages(self) -> None:
        with ExitStack() as stack:
            client = None
            if has_pending_work(self._plan):
                stack.enter_context(self._progress)
                client_context = open_scheduler(
                    self._plan,
                    self._address,
                    self._is_verbose,
                    self._on_allocation,
                    self._on_update,
                )
                client = stack.enter_context(client_context)
            else:
                for line in filter(None, map(describe_carried_trials, self._plan.searches)):
                    logger.info(line)
                logger.info(f"{self._builder.study.name}: nothing is left to train or score.")
            self._connection.rename_damaged_database()
            self._synchronizer.start()  # importing MLflow overlaps with the workers' start
            self._builder.fingerprints.save()
            record_upgrade(self._builder)
            self._builder.study_store.write_shared_state(TABLE_RUNS_STATE, None)  # until the end
            self._restore_identities()
            record_stage_references(self._plan)
            for search in self._plan.searches:
                search.save_carried_trials()
            if client:
                self._run_pending(client)

    def _restore_identities(self) -> None:
        """Rewrite each `stage.json` that `repair_stages` deleted as damaged."""
        store = self._builder.store
        for stage in self._plan.list_stages():
            if store.is_done(stage) and not store.has_artifact(stage, IDENTITY):
                store.write_identity(stage)

    def _handle_abort(self, error: BaseException) -> None:
        self._builder.storage.set_retry_timeout(0)
        reason = str(error) if isinstance(error, Exception) else None
        self._log.append_line(f"The run was interrupted: {reason or 'by a signal'}")
        self._log.write_pending()
        with suppress(StorageError):
            self._progress.set_final_state("interrupted", reason)
        if self._synchronizer.is_started:
            with suppress(StorageError, TrackingError):  # the next run logs what is missing
                self._synchronizer.close(self._plan, "interrupted")

    def _run_pending(self, client: SchedulerClient) -> None:
        while True:
            self._synchronizer.track_plan(self._plan)
            self._progress.refresh_counts()
            if searches := _list_pending_searches(self._plan):
                self._run_search(searches[0], client)
            elif stages := self._list_pending_stages():
                self._attempted_ids.update(stage.id for stage in stages)
                client.run_stages(stages)
            else:
                return
            self._plan.refresh()
            for search in self._plan.searches:
                search.save_carried_trials()
            self._log.index_plan()
            record_stage_references(self._plan)

    def _run_search(self, search: SearchState, client: SchedulerClient) -> None:
        # Stages shared by all trials run first. Search-independent stages fill the idle groups.
        client.submit_stages([*search.shared_stages, *self._list_pending_stages()])
        from ..execution.tuner import run_search

        client.run_stages(search.shared_stages)
        run_search(search, client, partial(self._on_trial, search))
        trial_count = len(search.trials)
        if search.is_exhausted:
            logger.info(
                f"{search.name}: the space is exhausted after {trial_count} trials"
                + (" within the constraints." if search.settings.constraints else ".")
            )
        elif search.is_out_of_time:
            logger.info(f"{search.name}: search.hours elapsed after {trial_count} trials.")
        if search.best_trial is None:
            logger.warning(f"{search.name}: no trial is complete, so there is no best trial.")

    def _list_pending_stages(self) -> list[Stage]:
        return [s for s in _list_unfinished_stages(self._plan) if s.id not in self._attempted_ids]

    def _is_complete(self) -> bool:
        """Return whether all work succeeded. A trial may diverge; a table's seed may not."""
        plan, store = self._plan, self._builder.store
        are_searches_complete = all(
            search.best_trial and not search.remaining_count for search in plan.searches
        )
        stages = plan.list_table_stages()
        return are_searches_complete and all(
            store.is_done(s) and not store.find_divergence(s) for s in stages
        )

    def _on_allocation(self, allocation: ResourceAllocation) -> None:
        for line in summarize_plan(self._plan, allocation):
            logger.info(line)

    def _on_update(self, update: SchedulerUpdate) -> None:
        self._progress.on_update(update)
        for event in update.events:
            if event.kind == "logged":
                self._log.index_log(event.stage)
            if event.kind not in ("stepped", "printed"):
                self._synchronizer.mark_dirty(event.stage.id)

    def _on_trial(self, search: SearchState, trial: Trial) -> None:
        self._log.index_trial(search, trial)
        self._progress.on_trial(search, trial)
        self._synchronizer.add_runs([build_trial_run_spec(search, trial)])
