"""Names that users' programs and study files rely on. Add to these lists, and remove nothing.

`test_manual.py` checks the manual against the code, so it cannot see a rename in both. Output
columns, files and MLflow's names are asserted by the tests of the code that writes them.
"""

import inspect
import pkgutil

import pytest
import typer.main

from avsweep.orchestrator.cli import app
from avsweep.orchestrator.stages.config import Configuration
from avsweep.search_spaces.loader import find_study
from avsweep.search_spaces.study import StudySchema
from avsweep.search_spaces.validation import iter_keys
from avsweep.trainables.metrics.registry import BUILT_IN_METRICS

PARAMETERS = {
    "orchestrator:run": "study overrides dir address on_code_change verbose",
    "orchestrator:load_tables": "name dir",
    "orchestrator:load_trials": "name dir",
    "orchestrator:load_model": "name_or_checkpoint dir arm seed settings recipe device",
}
ATTRIBUTES = {
    "orchestrator": "BadInput Halted",
    "orchestrator.inference.pyfunc": "_load_pyfunc",  # stored in registered models
    "trainables": "log_scalar",
    "models.lips.front_end": "build_front_end",
    "orchestrator.driver.result:StudyResult": "name report complete shortfall",
    "trainables.data.batch:Batch": "mixture lips reverberant dry noise",
    "trainables.metrics.own": "metric",
    "trainables.metrics.own:_MetricOptions": "label unit decimals higher_is_better model floor",
    "trainables.separator": "Settings",
    "trainables.separator:SeparatorRecipe": "network settings presets replayable",
    "trainables.task": "TaskSettings Outcome",
    "trainables.task:Task": "build_model forward initialise check parameter_groups replayable "
    "speakers_per_pass trained_speakers",
    "trainables.extraction": "ExtractionSettings",
    "trainables.extraction:ExtractionTask": "network",
    "trainables.recipe": "Training",
    "trainables.recipe:Recipe": "settings_class trainings presets post_hoc finish check_settings",
}
OPTIONS = {
    "init": "",
    "plan": "dir address on-code-change estimate json",
    "debug": "dir arm steps overfit profile",
    "run": "dir address on-code-change verbose",
    "logs": "dir trial arm seed follow storage",
    "stop": "dir trial arm storage",
    "export": "dir out register arm seed",
    "status": "dir",
    "report": "dir out tracking",
    "clean": "dir superseded caches dry-run",
    "ui": "dir port",
    "prepare": "workers",
    "separate": "dir out arm seed set recipe chunk-seconds device",
    "score": "estimate reference mixture metrics text recogniser language speaker-model enrolment "
    "jobs json",
}
PRESETS = {
    "gaanet": "paper published released small tiny",
    "cfavss": "paper published small tiny",
}
METRICS = (
    "si_snr si_snri si_sdr sdr sdri pesq pesq_nb pesq_nb_raw stoi estoi cer spk_sim "
    "dnsmos_ovrl dnsmos_sig dnsmos_bak dnsmos_p808"
)


@pytest.mark.parametrize(("path", "names"), PARAMETERS.items())
def test_functions_keep_their_parameters(path, names):
    function = pkgutil.resolve_name(f"avsweep.{path}")
    assert set(names.split()) <= set(inspect.signature(function).parameters)


@pytest.mark.parametrize(("path", "names"), ATTRIBUTES.items())
def test_modules_and_classes_keep_their_attributes(path, names):
    owner = pkgutil.resolve_name(f"avsweep.{path}")
    declared = getattr(owner, "__annotations__", {})
    assert [n for n in names.split() if not hasattr(owner, n) and n not in declared] == []


@pytest.mark.parametrize(("name", "options"), OPTIONS.items())
def test_commands_keep_their_options(name, options):
    command = typer.main.get_command(app).commands[name]
    actual = {option for parameter in command.params for option in parameter.opts}
    assert {f"--{option}" for option in options.split()} <= actual


@pytest.mark.parametrize("recipe", PRESETS)
def test_recipes_keep_their_presets_and_study_keys(recipe, request):
    config = Configuration(recipe, {"data.path": "synthetic"})
    assert set(PRESETS[recipe].split()) <= set(config.recipe.presets)
    lines = request.path.with_name("study_keys.txt").read_text().splitlines()
    expected = {key for owner, key in map(str.split, lines) if owner in (recipe, "all")}
    assert expected <= {*config.values, *iter_keys(StudySchema)}


def test_metrics_and_built_in_studies_keep_their_names():
    assert set(METRICS.split()) <= set(BUILT_IN_METRICS)
    assert all(find_study(name).exists() for name in ("demo", "gaanet-paper", "cfavss-paper"))
