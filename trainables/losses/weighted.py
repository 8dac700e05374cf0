"""The `loss` section of a single-speaker separator: a weighted sum of built-in and user terms."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor, nn

from ...models.plugins import allow_plugin_or, is_import_path
from ...models.settings import Settings
from ...search_spaces.dotted_keys import flatten_config
from ..common.scalars import log_scalar
from .snr import compute_si_snr, compute_snr
from .spectral import compute_multi_resolution_distance

_RATIOS = {"si_snr": compute_si_snr, "snr": compute_snr}
_DISTANCES = {
    "l1": lambda estimate, reference: (estimate - reference).abs().mean(-1),
    "mrstft": compute_multi_resolution_distance,
}

TermName = Annotated[str, allow_plugin_or(*_RATIOS, *_DISTANCES)]


class LossSettings(Settings):
    """One term, `kind`, or in its place a weighted sum of `terms`."""

    PLUGIN_FIELDS: ClassVar[tuple[str, ...]] = ("kind", "terms")

    kind: TermName = "si_snr"
    max_db: float | None = Field(default=None, gt=0)  # a soft cap on si_snr and snr
    terms: dict[TermName, Annotated[float, Field(ge=0)]] = {}
    args: dict[str, Any] = {}  # each is passed to the terms that have a parameter of its name

    @field_validator("terms", mode="before")
    @classmethod
    def _join_dotted_names(cls, terms: Any) -> Any:
        return flatten_config(terms) if isinstance(terms, dict) else terms

    @model_validator(mode="after")
    def _validate_terms(self) -> Self:
        if self.terms and not any(self.terms.values()):
            raise ValueError("terms needs a weight above 0")
        if self.terms and is_import_path(self.kind) and self.kind not in self.terms:
            raise ValueError(f"terms replaces kind; add {self.kind} to terms, with a weight")
        return self

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each term, in an order that does not depend on the study file's."""
        return dict(sorted(self.terms.items())) or {self.kind: 1.0}


class WeightedLoss(nn.Module):
    """Maps estimates and references, (batch, time), to a scalar in fp32."""

    def __init__(self, settings: LossSettings) -> None:
        super().__init__()
        self._settings, self._terms, accepted = settings, {}, set()
        for name in settings.weights:
            if name in _RATIOS:
                self._terms[name] = partial(_compute_negative_ratio, name, settings.max_db)
            elif factory := pkgutil.resolve_name(name) if ":" in name else _DISTANCES.get(name):
                parameters = _list_keyword_parameters(factory, settings.args)
                arguments = {k: v for k, v in settings.args.items() if k in parameters}
                is_class = inspect.isclass(factory)
                self._terms[name] = (
                    factory(**arguments) if is_class else partial(factory, **arguments)
                )
                accepted |= parameters
        if unknown := settings.args.keys() - accepted:
            raise TypeError(
                f"loss.args.{min(unknown)} is not a parameter of {' or '.join(self._terms)}"
            )
        self.stateful_terms = nn.ModuleList(
            term for term in self._terms.values() if isinstance(term, nn.Module)
        )

    def forward(self, estimate: Tensor, reference: Tensor) -> Tensor:
        weighted = []
        with torch.autocast("cuda" if estimate.is_cuda else "cpu", enabled=False):
            for name, weight in self._settings.weights.items():
                if weight:
                    value = self._compute_term(name, estimate.float(), reference.float())
                    weighted.append(weight * value)
                    if self._settings.terms:
                        log_scalar(f"loss/{name}", value)
        return sum(weighted[1:], weighted[0])

    def _compute_term(self, name: str, estimate: Tensor, reference: Tensor) -> Tensor:
        value = self._terms[name](estimate, reference)
        if not isinstance(value, Tensor) or value.shape not in ((), estimate.shape[:1]):
            actual = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value)
            raise ValueError(
                f"{name} must return a scalar tensor or one of shape (batch,) = "
                f"({len(estimate)},), got {actual}"
            )
        if estimate.requires_grad and not value.requires_grad:
            raise ValueError(f"{name} returns a value without a gradient")
        return value.mean()


def _compute_negative_ratio(
    name: str, max_db: float | None, estimate: Tensor, reference: Tensor
) -> Tensor:
    return -_RATIOS[name](estimate, reference, max_db)


def _list_keyword_parameters(factory: Callable[..., Any], arguments: dict[str, Any]) -> set[str]:
    """Return the parameters of `factory` other than the signals. `**kwargs` takes `arguments`."""
    parameters = list(inspect.signature(factory).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return set(arguments)
    return {parameter.name for parameter in parameters[0 if inspect.isclass(factory) else 2 :]}
