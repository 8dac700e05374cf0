"""The `iianet` recipe: GAANet's network without `gga` and `amf`."""

from ..gaanet.recipe import RELEASED, SMALL, TINY, GAANetRecipe

# IIANet's released configuration for LRS2-2Mix is the one that GAANet's authors released too.
_PRESETS = {
    "paper": RELEASED | {"lips": {}},
    "published": RELEASED,
    "released": RELEASED,
    "small": SMALL,
    "tiny": TINY,
}


class IIANetRecipe(GAANetRecipe):
    presets = {
        name: preset | {"model": {**preset.get("model", {}), "gga": False, "amf": False}}
        for name, preset in _PRESETS.items()
    }
