"""Checks of settings that several recipes share."""

from ...search_spaces.errors import BadInput


def check_phase_is_visible(section: str, input_kind: str, output_kind: str) -> None:
    """Raise BadInput if the TF-GridNet of `section` must predict a phase that it cannot see."""
    if (input_kind, output_kind) == ("magnitude", "spectrum"):
        raise BadInput(
            f"{section}.output: spectrum must predict the phase, which "
            f"{section}.input: magnitude hides; use output: mask or input: spectrum"
        )
