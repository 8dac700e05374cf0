"""Notices for a study that last ran with avsweep 0.2.0 or earlier: which stages run again."""

from ...search_spaces.paths import is_path_key
from ...trainables.data.settings import DEFAULT_RATIO_DB
from ..stages.builder import StageBuilder
from ..stages.hashed_settings import iter_files

_STATE_NAME = "rules"
_RULES_VERSION = 1
_CFAVSS_KEYS = "coarse.model.input", "coarse.model.output", "refine.model.output"


def list_upgrade_notices(builder: StageBuilder) -> list[str]:
    study_store = builder.study_store
    if (
        not study_store.read_shared_state("code")
        or study_store.read_shared_state(_STATE_NAME, 0, ignore_damage=True) >= _RULES_VERSION
    ):
        return []
    config, index = builder.base, builder.get_index(builder.base)
    changes = list(index.changes)
    low, high = index.get_ratio_range(config.data, "train")
    if config.data.ratio_db is None and (low, high) != DEFAULT_RATIO_DB:
        changes.append(
            f"Remixing now covers the set's own ratios, {low:g} to {high:g} dB; "
            "data.ratio_db=[-5,5] keeps the earlier trainings."
        )
    if builder.study.recipe == "cfavss" and builder.study.preset in ("paper", "published"):
        keys = [k for k in _CFAVSS_KEYS if k not in builder.study.settings]
        if overrides := " ".join(f"{key}=spectrum" for key in keys):
            changes.append(f"The preset has new defaults; {overrides} keeps the earlier trainings.")
    files = iter_files(config.values, config.file_keys)
    if keys := sorted({key for key, _ in files if not is_path_key(key)}):
        changes.append(f"The file of {', '.join(keys)} is now identified by its content.")
    return [f"Changed by the upgrade, so its stages run again: {change}" for change in changes]


def record_upgrade(builder: StageBuilder) -> None:
    builder.study_store.write_shared_state(_STATE_NAME, _RULES_VERSION)
