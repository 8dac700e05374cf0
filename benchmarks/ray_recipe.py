"""Ray's documented recipe: a Tune function starts a TorchTrainer, whose worker logs to MLflow."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from avsweep.trainables.training.trainer import Trainer

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


def train_and_log(
    trainer: Trainer, config: dict[str, Any], test: Callable[[], dict[str, float]] = dict
) -> None:
    """A checkpoint and metrics after each epoch, and the scores of `test` after the last."""
    import mlflow
    from ray import train

    mlflow.set_tracking_uri(config["tracking"])
    with mlflow.start_run():
        mlflow.log_params(config["settings"])
        while not trainer.is_finished:
            trainer.run_epoch()
            metrics = trainer.history[-1] | (test() if trainer.is_finished else {})
            mlflow.log_metrics(metrics, step=len(trainer.history))
            with tempfile.TemporaryDirectory() as directory:
                torch.save(trainer.state_dict(), Path(directory, "state.pt"))
                train.report(metrics, train.Checkpoint.from_directory(directory))


def run_recipe(
    train_function: Callable[[dict[str, Any]], None],
    space: dict[str, Any],
    directory: Path,
    samples: int = 1,
    parallel: int = 1,
) -> list[dict[str, Any]]:
    """Each trial's last metrics. A trial has one core."""
    import mlflow
    from ray import train, tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    tracking = f"sqlite:///{directory}/mlflow.db"
    mlflow.MlflowClient(tracking).search_experiments()  # or the first trials race to create it

    def run_trial(config: dict[str, Any]) -> None:
        TorchTrainer(
            train_function,
            train_loop_config=config | {"tracking": tracking},
            scaling_config=train.ScalingConfig(num_workers=1),
            run_config=train.RunConfig(
                name=tune.get_context().get_trial_id(),
                storage_path=str(directory),
                callbacks=[TuneReportCallback()],
            ),
        ).fit()

    # The trial function reserves no CPU, which leaves all cores for training.
    results = tune.Tuner(
        tune.with_resources(run_trial, {"memory": 2**20}),
        param_space=space,
        tune_config=tune.TuneConfig(num_samples=samples, max_concurrent_trials=parallel),
        run_config=tune.RunConfig(storage_path=str(directory), verbose=0),
    ).fit()
    if results.errors:
        raise results.errors[0]
    return [result.metrics or {} for result in results]
