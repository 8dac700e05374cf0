"""Describes how a study's mixtures were made, for the report."""

from collections.abc import Mapping
from pathlib import Path

from ..settings import DEFAULT_RATIO_DB, HELD_OUT, SIMULATED, DataSettings, Split
from .split_data import SplitData


def describe_mixing(
    splits: Mapping[Split, SplitData], settings: DataSettings, ratio_range: tuple[float, float]
) -> str:
    """Return the description. `ratio_range` is that of the training split."""
    training = settings.apply_training_overrides()
    drawn_range = settings.ratio_db or DEFAULT_RATIO_DB
    scenes = describe_scenes(training, ratio_range)
    if training != settings and any(splits[split].clips for split in HELD_OUT):
        held_out = describe_scenes(settings, drawn_range)
        scenes += f" That is in training; validation and test have {held_out}"
        drawn_range = ratio_range
    if settings.training.fraction < 1:
        fraction = f" Training used {100 * settings.training.fraction:g}% of its split."
    else:
        fraction = ""
    if not any(split_data.premixed for split_data in splits.values()):
        return scenes + fraction
    sentences = []
    remixed = bool(splits["train"].premixed) and training.should_remix
    if remixed:
        sentences.append("For training, the sources of the published mixtures were remixed.")
    elif splits["train"].premixed:
        sentences.append("Training used the published mixtures, with either speaker first.")
    if published := " and ".join(split for split in HELD_OUT if splits[split].premixed):
        sentences.append(
            f"The published mixtures of {published} were scored as they are, once for each speaker."
        )
    if remixed or any(split_data.clips for split_data in splits.values()):
        sentences.append(f"The mixtures that we made have {scenes}")
    if drawn_range != ratio_range and any(splits[split].clips for split in HELD_OUT):
        sentences.append(f"Outside training, their ratios lie within {drawn_range[1]:g} dB.")
    return " ".join(sentences) + fraction


def describe_scenes(settings: DataSettings, ratio_range: tuple[float, float]) -> str:
    probabilities = {
        count: probability
        for count, probability in enumerate(settings.talkers, start=2)
        if probability
    }
    talkers = " or ".join(
        f"{count} ({probability:.0%})" if len(probabilities) > 1 else str(count)
        for count, probability in probabilities.items()
    )

    def describe_sounds(source: str, noun: str) -> str:
        return f"simulated {noun}" if source == SIMULATED else f"{noun} from {Path(source).name}"

    def format_range(bounds: tuple[float, float]) -> str:
        return f"{bounds[0]:g} to {bounds[1]:g} dB"

    rooms = (
        describe_sounds(settings.rirs, "room responses") if settings.rirs else "no reverberation"
    )
    noise = "no noise"
    if settings.noise:
        noise = (
            f"{describe_sounds(settings.noise, 'noise')} at an SNR of "
            f"{format_range(settings.snr_db)}"
        )
    return f"{talkers} talkers at ratios of {format_range(ratio_range)}, with {rooms} and {noise}."
