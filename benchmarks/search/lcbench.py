"""One task of YAHPO Gym's surrogate of LCBench, with learning curves of 52 epochs."""

import functools
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from avsweep.orchestrator.search.space import Dimension
from avsweep.search_spaces.dotted_keys import FlatConfig

EPOCHS = 52
DIMENSIONS = [
    Dimension("batch_size", None, 16, 512, log=True, step=1, integer=True),
    Dimension("learning_rate", None, 1e-4, 0.1, log=True),
    Dimension("momentum", None, 0.1, 0.99),
    Dimension("weight_decay", None, 1e-5, 0.1),
    Dimension("num_layers", None, 1, 5, step=1, integer=True),
    Dimension("max_units", None, 64, 1024, log=True, step=1, integer=True),
    Dimension("max_dropout", None, 0.0, 1.0),
]
_ACCURACY_COLUMN = 1


class SurrogateTask:
    """Regret is 0 for the best of 2,000 random points and 1 for their median.

    `noise` is the standard deviation, in units of regret, of each score that a policy sees.
    """

    def __init__(self, path: Path, index: int, seed: int, noise: float) -> None:
        self._session, self._index, self._noise = _open_session(path), index, noise
        self.seed = 1000 * index + seed
        reference = self._predict(_sample_points(2000, np.random.default_rng(index)), EPOCHS)
        self._best, self._scale = reference.max(), reference.max() - np.median(reference)
        *points, self.poor_default = _sample_points(26, np.random.default_rng([index, seed, 1]))
        self.good_default = points[self._predict(points, EPOCHS).argmax()]

    def observe_curve(self, params: FlatConfig) -> list[float]:
        generator = np.random.default_rng([self.seed, zlib.crc32(repr(params).encode())])
        curve = self._predict([params] * EPOCHS, np.arange(1, EPOCHS + 1))
        return (curve + generator.normal(0, self._noise * self._scale, EPOCHS)).tolist()

    def compute_regret(self, params: FlatConfig) -> float:
        return float((self._best - self._predict([params], EPOCHS)[0]) / self._scale)

    def _predict(self, points: Sequence[FlatConfig], epochs: int | np.ndarray) -> np.ndarray:
        rows = [[point[dimension.key] for dimension in DIMENSIONS] for point in points]
        inputs = {
            "x_cat": np.full((len(rows), 1), self._index, np.int32),
            "x_cont": np.column_stack([np.broadcast_to(epochs, len(rows)), rows]).astype("float32"),
        }
        return np.asarray(self._session.run(None, inputs)[0], float)[:, _ACCURACY_COLUMN]


@functools.cache
def _open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def _sample_points(count: int, generator: np.random.Generator) -> list[FlatConfig]:
    columns = {}
    for dimension in DIMENSIONS:
        margin = 0.5 * dimension.integer
        bounds = np.array([dimension.low - margin, dimension.high + margin])
        if dimension.log:
            values = np.exp(generator.uniform(*np.log(bounds), count))
        else:
            values = generator.uniform(*bounds, count)
        columns[dimension.key] = [*map(dimension.round_value, values.tolist())]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
