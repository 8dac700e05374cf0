"""Loads a study together with the user's modules that it names."""

import sys
from collections.abc import Iterable
from pathlib import Path

from ...search_spaces.errors import BadInput
from ...search_spaces.loader import find_study, load_study
from ...search_spaces.paths import FileKeys
from ...search_spaces.study import Study
from ...trainables.common.user_code import report_user_errors
from .source_hashing import forget_edited_modules, hash_user_sources, list_user_modules


def open_study(name: str, overrides: Iterable[str]) -> Study:
    """Load the study file or built-in study `name`, and make its user modules importable."""
    path, overrides = find_study(name), list(overrides)
    study = load_study(path, overrides)
    if modules := list_user_modules(
        study
    ):  # they may be beside the study file or in the current directory
        sys.path += [
            directory
            for directory in (str(path.parent), str(Path.cwd()))
            if directory not in sys.path
        ]
        if "__main__" in modules:
            raise BadInput(
                "workers cannot import `__main__`; put that code in a file beside the study, in a "
                "notebook with %%writefile"
            )
        forget_edited_modules()
        with report_user_errors(f"cannot import {', '.join(modules)}"):
            hash_user_sources(modules)  # records the versions for the next call
    file_keys = get_recipe_file_keys(study)
    return load_study(path, overrides, file_keys) if file_keys else study


def get_recipe_file_keys(study: Study) -> FileKeys:
    """Import the user's recipes, and return their file settings. Built-in ones have none."""
    if not (names := [name for name in study.recipes if ":" in name]):
        return {}
    from .hashed_settings import get_file_keys
    from .registry import load_recipe

    classes = (load_recipe(name).settings_class for name in names)
    return {key: kind for c in classes for key, kind in get_file_keys(c).items()}
