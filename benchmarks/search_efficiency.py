"""Measures the search policy's speed-up over two peers on YAHPO Gym's surrogate of LCBench.

It drives the product's sampler and scheduler without Ray. A speed-up is a peer's budget, 10 or 20
trainings, divided by the budget at which avsweep reaches the peer's mean regret; the smaller of the
two is given, with a 95% bootstrap interval over tasks.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before NumPy is imported

import argparse
import json
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from search.avsweep_policy import run_avsweep
from search.lcbench import SurrogateTask
from search.peer_policies import run_optuna_halving, run_version_0_2

BUDGETS = np.array([1, 2, 2.5, 3.5, 5, 7, 10, 14, 20, 30])
PEER_BUDGETS = np.array([10, 20])
# For each speed-up: avsweep's start and the peer.
COMPARISONS = {
    "speedup_good_default": ("good_default", "version_0_2"),
    "speedup_same_default": ("good_default", "optuna_halving"),
    "speedup_poor_default": ("poor_default", "version_0_2"),
}
BOOTSTRAP_SAMPLES = 2000


def measure_regrets(options: argparse.Namespace, index: int) -> dict[str, np.ndarray]:
    """Return each policy's regret at each of its budgets on one task, averaged over seeds."""
    runs = []
    for seed in range(options.seeds):
        task = SurrogateTask(options.surrogate, index, seed, options.noise)
        starts = {"good_default": task.good_default, "poor_default": task.poor_default}
        runs.append(
            {
                name: [
                    run_avsweep(task, start, budget, options.workers, options.sampler)
                    for budget in BUDGETS
                ]
                for name, start in starts.items()
            }
            | {
                "version_0_2": run_version_0_2(task, PEER_BUDGETS, options.workers),
                "optuna_halving": run_optuna_halving(task, PEER_BUDGETS, options.workers),
            }
        )
    return {name: np.mean([run[name] for run in runs], axis=0) for name in runs[0]}


def find_budget(regrets: np.ndarray, target: float) -> float:
    """Return the budget at which `regrets` reach `target`, interpolated on a log scale."""
    if not len(reached := np.flatnonzero(regrets <= target)):
        return np.inf
    indexes = [reached[0], max(0, reached[0] - 1)]
    return float(np.exp(np.interp(target, regrets[indexes], np.log(BUDGETS[indexes]))))


def compute_speedup(regrets: np.ndarray, peer_regrets: np.ndarray) -> float:
    """Return the speed-up from regrets of shape (task, budget); 0 if the peer is not reached."""
    budgets = [find_budget(regrets.mean(axis=0), target) for target in peer_regrets.mean(axis=0)]
    return float(min(PEER_BUDGETS / budgets))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--surrogate", type=Path, required=True, help="model.onnx")
    parser.add_argument("--tasks", type=Path, required=True, help="a JSON list of task indexes")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=1, help="simulated parallel trials")
    parser.add_argument(
        "--noise", type=float, default=0, help="standard deviation of a score, in units of regret"
    )
    parser.add_argument("--sampler", default="auto")
    parser.add_argument("--processes", type=int, default=-1)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    indexes = json.loads(options.tasks.read_text())
    tasks = Parallel(options.processes)(delayed(measure_regrets)(options, i) for i in indexes)
    regrets = {name: np.array([task[name] for task in tasks]) for name in tasks[0]}
    samples = np.random.default_rng(0).integers(
        len(indexes), size=(BOOTSTRAP_SAMPLES, len(indexes))
    )
    speedups = {}
    for key, (start, peer) in COMPARISONS.items():
        resampled = [compute_speedup(regrets[start][s], regrets[peer][s]) for s in samples]
        low, high = np.percentile(resampled, [2.5, 97.5])
        speedup = compute_speedup(regrets[start], regrets[peer])
        speedups |= {key: speedup, f"{key}_low": low, f"{key}_high": high}
    means = {
        name: {
            f"{budget:g}": round(regret, 4)
            for budget, regret in zip(
                BUDGETS if name.endswith("default") else PEER_BUDGETS, rows.mean(0), strict=True
            )
        }
        for name, rows in regrets.items()
    }
    if options.json:
        print(json.dumps(speedups | {"mean_regret": means}))
        return
    for key in COMPARISONS:
        low, high = speedups[f"{key}_low"], speedups[f"{key}_high"]
        print(f"{key}: {speedups[key]:.1f}x ({low:.1f} to {high:.1f})")
    for name, row in means.items():
        print(f"{name}: " + ", ".join(f"{regret:.3f} at {b}" for b, regret in row.items()))


if __name__ == "__main__":
    main()
