"""Scores the expensive signal metrics in other processes, so that a GPU need not wait for them."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from joblib.externals.loky import get_reusable_executor

from .registry import BUILT_IN_METRICS, Scorer

_MIN_CLIPS = 64  # fewer are scored before the processes have started
_MAX_PENDING_CLIPS = 512
_IDLE_TIMEOUT_SECONDS = 60
_SINGLE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")

Scores = dict[str, Any]


class MetricPool:
    """Scores built-in signal metrics in a process pool.

    User-defined and model-based metrics stay in this process, since they may use the GPU.

    Args:
        metrics: The names of the metrics to score.
        process_count: With fewer than 2, all metrics are scored in this process.
        clip_count: How many targets will be scored.
    """

    def __init__(self, metrics: Sequence[str], process_count: int, clip_count: int) -> None:
        self._metrics, self._process_count = metrics, process_count
        is_parallel = process_count > 1 and clip_count >= _MIN_CLIPS
        self._remote = [name for name in metrics if is_parallel and _is_remote(name)]
        self._local = [name for name in metrics if name not in self._remote]
        self._pending: deque[tuple[Future[list[Scores]], list[Scores]]] = deque()

    def score_estimates(self, scorer: Scorer, estimates: Sequence[np.ndarray]) -> list[Scores]:
        """Return the scores of one target's `estimates`.

        They are complete after `wait_for_results`.
        """
        results = [
            dict.fromkeys(self._metrics) | scorer.score_estimate(estimate, self._local)
            for estimate in estimates
        ]
        if self._remote:
            executor = get_reusable_executor(
                self._process_count, timeout=_IDLE_TIMEOUT_SECONDS, env=_SINGLE_THREAD
            )
            future = executor.submit(_score_estimates, *scorer.signals, estimates, self._remote)
            self._pending.append((future, results))
            self.wait_for_results(_MAX_PENDING_CLIPS)
        return results

    def wait_for_results(self, max_pending: int = 0) -> None:
        while len(self._pending) > max_pending:
            future, results = self._pending.popleft()
            for result, scores in zip(results, future.result(), strict=True):
                result.update(scores)


def _is_remote(name: str) -> bool:
    return name in BUILT_IN_METRICS and not (
        BUILT_IN_METRICS[name].cheap or BUILT_IN_METRICS[name].model_provider
    )


def _score_estimates(
    reference: np.ndarray | None,
    mixture: np.ndarray | None,
    estimates: Sequence[np.ndarray],
    metrics: Sequence[str],
) -> list[Scores]:
    scorer = Scorer(reference, mixture)
    return [scorer.score_estimate(estimate, metrics) for estimate in estimates]
