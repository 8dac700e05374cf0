"""The `evaluate` section of a study."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...search_spaces.errors import BadInput
from ..data.video_augmentation import Condition
from ..metrics.metric_models import MetricModelSettings
from ..metrics.registry import METRICS, validate_metric_names

_REPORTED_FIELDS = ("name", "label", "unit", "higher_is_better", "decimals", "definition")


class EvaluateSettings(MetricModelSettings):
    """The metrics, the reference signal and the video conditions of the test evaluation."""

    metrics: tuple[str, ...] = Field(default=("si_snri", "sdri", "pesq", "stoi"), min_length=1)
    optional_metrics: tuple[str, ...] = ()  # added to `metrics` if their models are configured
    reference: Literal["reverberant", "dry"] = "reverberant"
    conditions: tuple[Condition, ...] = ()  # video degradations, scored in addition to clean video

    @field_validator("metrics", "optional_metrics", "conditions", mode="before")
    @classmethod
    def _wrap_single_name(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("metrics", "conditions")
    @classmethod
    def _deduplicate_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names))

    @field_validator("metrics", "optional_metrics")
    @classmethod
    def _validate_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        try:
            validate_metric_names(names)
        except BadInput as error:
            raise ValueError(error) from None  # pydantic adds the key
        return names

    @model_validator(mode="after")
    def _add_optional_metrics(self) -> Self:
        providers = {name: METRICS[name].model_provider for name in self.optional_metrics}
        configured = [name for name, p in providers.items() if p is None or p.is_configured(self)]
        # pydantic keeps this instance, whose frozen fields only `vars` can set.
        vars(self).update(
            metrics=tuple(dict.fromkeys([*self.metrics, *configured])), optional_metrics=()
        )
        return self

    def check_metrics(
        self, metrics: Sequence[str], data: Mapping[str, Any], split: str = "test"
    ) -> None:
        """Raise BadInput with every reason why `metrics` cannot be computed on `split`.

        `data` is the result of `DataIndex.describe`. Each metric model is loaded once per process.
        """
        errors = _list_missing_inputs(metrics, data["referenced"], data["transcribed"], split)
        for provider in filter(None, (METRICS[name].model_provider for name in metrics)):
            try:
                provider.check(self)
            except BadInput as error:
                errors.append(str(error))
        if errors:
            raise BadInput("\n".join(dict.fromkeys(errors)))

    def get_dependencies(
        self, metrics: Sequence[str], text_fingerprint: str | None = None
    ) -> dict[str, Any]:
        """Return the identities of the models and transcripts that `metrics` use."""
        providers = filter(None, (METRICS[name].model_provider for name in metrics))
        dependencies = {
            key: value
            for provider in providers
            for key, value in provider.get_identity(self).items()
        }
        if text_fingerprint and any("text" in METRICS[name].needs for name in metrics):
            dependencies["texts"] = text_fingerprint
        return dependencies

    def describe_metrics(self) -> list[dict[str, Any]]:
        """Return the report's description of each metric."""
        return [
            {field: getattr(metric, field) for field in _REPORTED_FIELDS}
            | {
                "model": metric.model_provider.describe_model(self)
                if metric.model_provider
                else metric.model
            }
            for metric in (METRICS[name] for name in self.metrics)
        ]


def _list_missing_inputs(
    metrics: Sequence[str],
    referenced: Mapping[str, bool],
    transcribed: Mapping[str, bool],
    split: str,
) -> list[str]:
    if split == "validation" and not referenced[split]:
        return ["the validation split has no references, which the validation loss needs"]
    missing = {}
    if not transcribed[split]:
        missing["text"] = "transcripts"
    if not referenced[split]:
        missing["enrolment"] = "clean clips of the speakers"
        # Otherwise the test set is still scored by the reference-free metrics.
        if all("reference" in METRICS[name].needs for name in metrics):
            missing["reference"] = "references; add a metric that needs none, such as dnsmos_ovrl"
    errors = []
    for need, description in missing.items():
        if names := [name for name in metrics if need in METRICS[name].needs]:
            errors.append(
                f"{', '.join(names)} cannot be scored: the {split} split has no {description}"
            )
    return errors
