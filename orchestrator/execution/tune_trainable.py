"""The Tune trainable. It delegates to the scheduler, so stopping it ends no worker."""

from dataclasses import dataclass
from typing import Any

import ray
from ray import tune

from ..storage.stage_store import Stage

EPOCH, METRICS, EVALUATED = "epoch", "metrics", "evaluated"


@dataclass(frozen=True)
class TrialSpec:
    """The training of a trial up to its next pause. Each promotion is a new Tune trial."""

    key: str
    evaluation: Stage
    monitored: Stage | None  # the training that early stopping may pause
    start_epoch: int  # the number of its epochs whose metrics the trial has
    pause_epoch: int | None
    extra_metrics: dict[int, tuple[str, ...]]  # by epoch


class ProxyTrainable(tune.Trainable):
    def setup(self, config: dict[str, Any], scheduler: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        self._scheduler = scheduler
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._spec: TrialSpec = new_config["spec"]
        self._epoch = self._spec.start_epoch
        return True

    def step(self) -> dict[str, Any]:
        spec = self._spec
        if spec.monitored:
            self._epoch = epoch = self._epoch + 1
            # Epochs that are already in the store are replayed without training.
            metrics: Any = ray.get(
                self._scheduler.train_until_epoch.remote(
                    spec.monitored, epoch, spec.key, spec.extra_metrics.get(epoch, ())
                )
            )
            if metrics:
                # Tune would flatten a mapping.
                is_paused = epoch == spec.pause_epoch
                return {EPOCH: epoch, METRICS: [*metrics.items()], "done": is_paused}
        finished: Any = ray.get(
            self._scheduler.run_stages.remote(spec.evaluation, trial_key=spec.key)
        )
        return {"done": True, EVALUATED: finished[0]}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Do nothing: all state is in the store."""
