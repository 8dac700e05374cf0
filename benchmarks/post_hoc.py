"""Scores 4 loss weights x 6 values of α: as one search, and with each point trained from scratch.

The search is timed from the command's start to its last score, Ray's start included. The points
from scratch run the same code in two plain processes, with no Ray or MLflow to pay for.
"""

import json
import multiprocessing
import time
from pathlib import Path

from command import create_scratch_study, time_command

WEIGHTS = [0.01, 0.03, 0.1, 0.3]
ALPHAS = [0.1, 0.25, 0.4, 0.55, 0.7, 0.85]
STUDY = f"""
recipe: cfavss
preset: small
data: {{path: synthetic, split_by: utterance}}
coarse: {{train: {{epochs: 2, steps_per_epoch: 100}}}}
refine: {{train: {{epochs: 2, steps_per_epoch: 30}}}}
search:
  trials: {len(WEIGHTS)}
  objective: {{si_sdr: 1, pesq: 4}}
  early_stopping: false
  space: {{refine.loss.over: {WEIGHTS}, fusion.alpha: {ALPHAS}}}
resources: {{parallel: 2, cpus_per_worker: 1}}
"""


def train_from_scratch(file: Path, overrides: list[str], weight: float, alpha: float) -> float:
    import torch

    from avsweep.orchestrator.execution.messages import StageRequest
    from avsweep.orchestrator.execution.stage_runner import StageRunner
    from avsweep.orchestrator.stages.builder import StageBuilder
    from avsweep.orchestrator.storage.work_directory import WorkDirectory
    from avsweep.search_spaces.loader import load_study
    from avsweep.trainables.common.distributed import DistributedContext

    torch.set_num_threads(1)
    study = load_study(file, [*overrides, f"storage={file.parent}/{weight}-{alpha}"])
    builder = StageBuilder(study, WorkDirectory(file.parent / "work"), None)
    config = builder.base.apply_overrides({"refine.loss.over": weight, "fusion.alpha": alpha})
    stage = builder.build_validation_stage(config, [{}], ["si_sdr", "pesq"], study.search.seed, "")
    runner = StageRunner(builder.store, builder.indexes, DistributedContext())
    for link in (*stage.upstream, stage):
        runner.run(StageRequest(link))
    return builder.store.read_result(stage)["means"][0]["si_sdr"]


def main() -> None:
    with create_scratch_study(STUDY, __doc__) as (file, overrides, work_directory):
        started = time.time()
        time_command("run", file, *overrides, "--dir", work_directory)
        searched = (
            max(path.stat().st_mtime for path in work_directory.glob("study/searches/*/*"))
            - started
        )
        results = [
            json.loads(path.read_text())
            for path in work_directory.glob("_store/evaluate/*/done.json")
        ]
        shared = [means["si_sdr"] for result in results for means in result["means"]]

        points = [(file, overrides, weight, alpha) for weight in WEIGHTS for alpha in ALPHAS]
        started = time.time()
        with multiprocessing.Pool(2) as pool:
            alone = pool.starmap(train_from_scratch, points, chunksize=1)
        scratch = time.time() - started
    gap = max(min(abs(score - other) for other in shared) for score in alone)
    print(f"{len(points)} points: search {searched:.0f} s, from scratch {scratch:.0f} s, ", end="")
    print(f"{scratch / searched:.1f}x; their SI-SDR differs by at most {gap:.1g} dB")


if __name__ == "__main__":
    main()
