"""Compares the winners of two search policies on GRID, on test and with fresh seeds.

The peer is an installation of avsweep that still has the search policy of 0.2.0. It has twice the
budget, and ignores the study's own values, so one peer search serves both learning rates.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd

EPOCHS, BUDGET, PEER_BUDGET = 4, 4, 8
SEARCH_SEEDS = 1000, 1001, 1002
LEARNING_RATES = {"preset": 2e-3, "poor": 1e-3}
STUDY = f"""
recipe: gaanet
preset: small
data: {{split_by: utterance}}
train: {{epochs: {EPOCHS}}}
search:
  space:
    train.lr: {{low: 1e-3, high: 1e-2, log: true}}
    model.n1: {{low: 1, high: 3}}
    model.depth: [2, 3, 4]
    model.gga: [false, true]
    model.amf: [false, true]
seeds: 2
evaluate: {{metrics: [si_snri]}}
resources: {{parallel: 1, cpus_per_worker: 1}}
"""


def start_study(
    options: argparse.Namespace, name: str, *overrides: str, source: Path | None = None
) -> subprocess.Popen[str]:
    command = sys.executable, "-m", "avsweep.orchestrator", "run", "study.yaml"
    return subprocess.Popen(
        [*command, f"name={name}", f"data.path={options.grid.resolve()}", *overrides],
        cwd=options.dir,
        env=os.environ | ({"PYTHONPATH": str(source.resolve())} if source else {}),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def count_peer_trials(options: argparse.Namespace, name: str, seed: int) -> int:
    """Return the trials that the peer starts within its budget, which the last one may exceed."""
    process = start_study(options, name, f"search.seed={seed}", source=options.peer)
    epoch_count = trial_count = 0
    for line in process.stderr or []:
        if match := re.match(r"trial \d+: (?:SI-SNRi|pruned after epoch (\d+))", line):
            epoch_count, trial_count = epoch_count + int(match[1] or EPOCHS), trial_count + 1
            if epoch_count >= PEER_BUDGET * EPOCHS:
                process.send_signal(signal.SIGINT)
                break
    process.communicate()
    return trial_count


def report_winner(
    options: argparse.Namespace, name: str, *overrides: str, source: Path | None = None
) -> None:
    process = start_study(options, name, *overrides, source=source)
    _, log = process.communicate()
    if process.returncode:
        sys.exit(log)
    report = options.dir / "avsweep-runs" / name / "report"
    trials = pd.read_csv(report / "trials.csv")
    winner = trials.loc[trials["objective"].idxmax()]
    test_mean = pd.read_csv(report / "tables" / "baseline.csv")["si_snri"].item()
    row = {"study": name, "test_si_snri": test_mean, "trials": len(trials)}
    print(json.dumps(row | {"winner": json.loads(winner.to_json())}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grid", type=Path)
    parser.add_argument("--dir", type=Path, required=True, help="keeps the trainings for a rerun")
    parser.add_argument("--peer", type=Path, help="run the avsweep package in this directory")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEARCH_SEEDS)
    options = parser.parse_args()
    options.dir.mkdir(parents=True, exist_ok=True)
    (options.dir / "study.yaml").write_text(STUDY)
    for seed in options.seeds:
        if options.peer:
            count = count_peer_trials(options, name := f"peer-{seed}", seed)
            overrides = f"search.seed={seed}", f"search.trials={count}"
            report_winner(options, name, *overrides, source=options.peer)
            continue
        for label, rate in LEARNING_RATES.items():
            overrides = f"search.seed={seed}", f"search.budget={BUDGET}", f"train.lr={rate}"
            report_winner(options, f"{label}-{seed}", *overrides)


if __name__ == "__main__":
    main()
