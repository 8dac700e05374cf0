"""The loader of a registered model. Each stores this module's name, so it must not move."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...search_spaces.errors import BadInput
from ...search_spaces.paths import CHECKOUT
from .loader import load_model
from .model import TrainedModel

# In the model's data directory.
MODEL_FILE = "model.pt"
CHECKOUT_DIRECTORY = "checkout"


class PyfuncSeparator:
    def __init__(self, model: TrainedModel) -> None:
        self._model = model

    def predict(self, model_input: Mapping[str, Any]) -> np.ndarray:
        """Call `separate` with the arguments in `model_input`."""
        if not (isinstance(model_input, Mapping) and {"mixture", "lips"} <= model_input.keys()):
            raise BadInput("expected a dict with the arrays `mixture` and `lips`")
        return self._model.separate(**model_input)

    def get_raw_model(self) -> TrainedModel:
        return self._model


def _load_pyfunc(data_path: str) -> PyfuncSeparator:
    """MLflow's entry point."""
    checkout = Path(data_path, CHECKOUT_DIRECTORY)
    settings = {CHECKOUT: str(checkout)} if checkout.exists() else {}
    return PyfuncSeparator(load_model(Path(data_path, MODEL_FILE), settings=settings))
