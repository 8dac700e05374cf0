"""Loads `start.weights` into any model."""

from collections import Counter
from itertools import takewhile
from pathlib import Path

from pydantic import Field, model_validator
from torch import nn

from ...models.lips.frozen import get_frozen_weights, list_frozen_front_ends
from ...models.settings import Settings
from .checkpoint import Weights, check_state_dict, read_weights, select_prefix
from .lip_weights import find_front_end


class StartSettings(Settings):
    """The `start` section. Planning replaces `study` by the `weights` of that study's model."""

    weights: str | None = Field(default=None, min_length=1)
    study: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _validate_one_source(self) -> "StartSettings":
        if self.weights and self.study:
            raise ValueError("expected weights or study, got both; set one to null")
        return self


def load_matching_weights(path: Path, model: nn.Module, upstream: nn.Module | None) -> None:
    """Load the weights of `model`, apart from those of `upstream`, strictly from `path`.

    Their names in the file may have any prefix. A frozen front end is loaded only if it has no
    `lips.weights`.
    """
    saved, state = read_weights(path), model.state_dict()
    fixed = set(get_frozen_weights(model))
    for name, module in model.named_modules():
        if module is upstream:
            fixed.update(module.state_dict(prefix=f"{name}."))
    names = [name for name in state if name not in fixed]
    # An authors' checkpoint lacks the names of the modules that wrap their network.
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    scope = "".join(
        f"{level[0]}." for level in takewhile(lambda level: len(set(level)) == 1, levels)
    )
    expected = {name.removeprefix(scope): state[name] for name in names}
    selected = select_prefix(saved, _find_prefix(saved, expected, scope))
    selected = {name: value for name, value in selected.items() if scope + name not in fixed}
    check_state_dict(selected, expected, "the model that the settings describe")
    model.load_state_dict({scope + name: value for name, value in selected.items()}, strict=False)
    for front_end in list_frozen_front_ends(model):
        name, weights = find_front_end(saved) or (None, {})
        if name == front_end.name and not (front_end.weights or front_end.is_loaded):
            check_state_dict(weights, front_end.network.state_dict(), f"the {name} front end")
            front_end.load_weights(weights)


def _find_prefix(saved: Weights, expected: Weights, default: str) -> str:
    """Return the prefix in `saved` under which most names and shapes of `expected` occur."""
    matches = Counter({default: 0})
    for key, value in saved.items():
        for start in (0, *(index + 1 for index, letter in enumerate(key) if letter == ".")):
            if (tensor := expected.get(key[start:])) is not None:
                matches[key[:start]] += 1 + (tensor.shape == value.shape)
    return matches.most_common(1)[0][0]
