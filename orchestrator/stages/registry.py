"""Resolves recipe names and stored task ids."""

import functools
import pkgutil
from typing import Any

from ...search_spaces.errors import BadInput
from ...search_spaces.validation import format_unknown_name
from ...trainables.common.user_code import cache_user_code, report_user_errors
from ...trainables.recipe import Recipe, Training

BUILT_IN_RECIPES = {
    "gaanet": "avsweep.trainables.recipes.gaanet.recipe:GAANetRecipe",
    "cfavss": "avsweep.trainables.recipes.cfavss.recipe:CFAVSSRecipe",
    "iianet": "avsweep.trainables.recipes.baselines.iianet:IIANetRecipe",
    "avconvtasnet": "avsweep.trainables.recipes.baselines.avconvtasnet:AVConvTasNetRecipe",
    "avtfgridnet": "avsweep.trainables.recipes.baselines.avtfgridnet:AVTFGridNetRecipe",
    "external": "avsweep.trainables.recipes.external.recipe:ExternalRecipe",
}


@cache_user_code
def load_recipe(name: str) -> Recipe[Any]:
    if name not in BUILT_IN_RECIPES and ":" not in name:
        raise BadInput(format_unknown_name("recipe", name, BUILT_IN_RECIPES))
    with report_user_errors(f"cannot import the recipe {name}"):
        recipe_class = pkgutil.resolve_name(BUILT_IN_RECIPES.get(name, name))
    if not (isinstance(recipe_class, type) and issubclass(recipe_class, Recipe)):
        raise BadInput(f"{name} is not a subclass of Recipe")
    return recipe_class()  # pyright: ignore[reportAbstractUsage]


@functools.cache
def get_built_in_tasks() -> dict[str, tuple[str, Training]]:
    """Map each built-in task's id to its recipe's name and its training at the defaults.

    Of the recipes that share a task, the first is used.
    """
    recipes = {name: load_recipe(name) for name in reversed(BUILT_IN_RECIPES)}
    return {
        training.task.get_id(): (name, training)
        for name, recipe in recipes.items()
        for training in recipe.trainings(recipe.settings_class())
    }
