"""Computes a plan's stages in this process, without Ray or MLflow."""

from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageRunner
from avsweep.trainables.common.distributed import DistributedContext


def create_runner(plan):
    return StageRunner(plan.builder.store, plan.builder.indexes, DistributedContext())


def compute_listed_stages(plan, runner):
    """Compute the stages that `plan` lists, and those that it lists as a result."""
    store = plan.builder.store
    while stages := [stage for stage in plan.list_stages() if not store.is_done(stage)]:
        for stage in stages:
            runner.run(StageRequest(stage))
        plan.refresh()
