"""The README and the manual name only what the product has."""

import functools
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer.main
from manual_pages import FENCED, PAGES, list_code

from avsweep.orchestrator.cli import app
from avsweep.orchestrator.planning.arms import list_arm_specs
from avsweep.orchestrator.search.space import SearchSpace
from avsweep.orchestrator.stages.config import Configuration
from avsweep.orchestrator.stages.registry import BUILT_IN_RECIPES
from avsweep.search_spaces import yaml_io
from avsweep.search_spaces.errors import BadInput
from avsweep.search_spaces.loader import BUILT_IN_DIRECTORY as BUILT_IN_STUDIES
from avsweep.search_spaces.loader import TEMPLATE_PATH, load_study
from avsweep.search_spaces.paths import TEST_SETS
from avsweep.search_spaces.study import StudySchema
from avsweep.search_spaces.validation import iter_keys, iter_mapping_keys
from avsweep.trainables.recipes.external.recipe import ExternalTaskSettings

FILE_NAME = re.compile(r".*\.(py|md|json|ya?ml|csv|html|tex|pt|pth|png|pdf|svg|wav|db|log|txt)")

MAPPING_KEYS = tuple(iter_mapping_keys(ExternalTaskSettings))

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def list_code_spans(page):
    return re.findall(r"`([^`\n]+)`", read_prose(page))


@functools.cache
def list_setting_keys():
    """Return every key of the study schema and of the built-in recipes, including sections."""
    keys = {*iter_keys(StudySchema), TEST_SETS, *MAPPING_KEYS}
    for recipe in BUILT_IN_RECIPES:
        keys |= set(Configuration(recipe, {"data.path": "synthetic"}).values)
    return keys | {key.rsplit(".", cut)[0] for key in keys for cut in range(1, 4)}


def is_setting(key):
    """A table under a section's heading leaves that section out."""
    key = re.sub(r"^(search\.space\..*)\.(low|high)$", r"\1", key)
    key = re.sub(r"^search\.(space|overrides)\.|^ablations\..*\.(grid|vary)\.", "", key)
    key = next((mapping for mapping in MAPPING_KEYS if key.startswith(f"{mapping}.")), key)
    return any(f".{known_values}".endswith(f".{key}") for known_values in list_setting_keys())


def check_study(file):
    study = load_study(file)
    base = Configuration.from_preset(study.recipe, study.preset, study.settings)
    if study.search:
        SearchSpace.from_distributions(
            base.apply_overrides(study.search.overrides), study.search.space
        )
    for ablation in study.ablations.values():
        ablation.get_estimates_arms()
        list_arm_specs(SimpleNamespace(study=study, base=base), ablation)
    for test_set in study.test_sets.items():
        base.get_test_data(*test_set)


@pytest.fixture
def find_errors(tmp_path, monkeypatch):
    """Checks a study, or a part that fits either recipe, beside the page's own modules."""
    monkeypatch.setattr("avsweep.orchestrator.stages.config.download_remote_paths", lambda v: v)
    monkeypatch.syspath_prepend(tmp_path)

    def find_study_errors(text):
        document, errors = yaml_io.parse_yaml(text), []
        document["data"] = {"path": "synthetic"} | document.get("data", {})
        if "search" in document:
            document["search"] = {"space": {"lips.features": [4]}} | document["search"]
        for recipe in [document["recipe"]] if "recipe" in document else BUILT_IN_RECIPES:
            (tmp_path / "a.yaml").write_text(
                yaml_io.dump_yaml(document | {"recipe": recipe}), "utf-8"
            )
            try:
                return check_study(tmp_path / "a.yaml")
            except BadInput as error:
                errors.append(str(error))
        return errors

    return find_study_errors


@each_page
def test_studies_pass_the_checks(page, find_errors, tmp_path):
    studies = list_code(page, "yaml")
    for code in list_code(page, "python"):
        if file := re.match(r"# (\S+)\.py\n", code):
            # Under a name of its own, since other tests import a `models` too.
            name = f"manual_{page.stem}_{Path(file[1]).name}"
            (tmp_path / f"{name}.py").write_text(code, "utf-8")
            studies = [
                text.replace(f"{file[1].replace('/', '.')}:", f"{name}:") for text in studies
            ]
    for text in studies:
        # Other YAML blocks belong to other tools.
        if any(key in list_setting_keys() for key in yaml_io.parse_yaml(text)):
            assert find_errors(text) is None, text


def test_template_and_the_built_in_studies_pass_them_too(find_errors):
    uncommented = re.sub(r"(?m)^( *)# (?=[a-z]+:| +[a-z -]+:)", r"\1", TEMPLATE_PATH.read_text())
    assert {"keep", "storage", "lips"} < set(yaml_io.parse_yaml(uncommented))
    for text in [uncommented, *(file.read_text() for file in BUILT_IN_STUDIES.glob("*.yaml"))]:
        assert find_errors(text) is None, text
    assert find_errors("search: {space: {model.dept: [1]}}")


@each_page
def test_commands_and_their_options_exist(page):
    commands = typer.main.get_command(app).commands
    lines = "".join(list_code(page, "sh", "bash", "")).replace("\\\n", " ").splitlines()
    wrong = []
    for line in [*lines, *list_code_spans(page)]:
        if call := re.search(r"(?:^|(?<!install)\s)avsweep ([a-z][^|;&#]*)", line):
            name, *words = (word.strip("[]") for word in shlex.split(call[1]))
            if name not in commands:
                wrong.append(line)
                continue
            options = {
                "--help",
                *(o for p in commands[name].params for o in p.opts + p.secondary_opts),
            }
            for word, equals, _ in (word.partition("=") for word in words):
                if word.startswith("--"):
                    wrong += [] if word in options else [line]
                elif equals and word != "KEY" and not is_setting(word):
                    wrong.append(line)
    assert wrong == []


@each_page
def test_dotted_settings_exist(page):
    sections = {part for key in list_setting_keys() for part in key.split(".")[:-1]}
    # Skip Python variables.
    sections -= set(re.findall(r"(?m)^(\w+) = ", "".join(list_code(page, "python"))))
    named = {
        matches[1]
        for span in list_code_spans(page)
        if (matches := re.match(r"(\w+(?:\.\w+)+)(?:$|[:=])", span))
    }
    intended = {
        key for key in named if key.split(".")[0] in sections and not FILE_NAME.fullmatch(key)
    }
    assert {key for key in intended if not is_setting(key)} == set()


@each_page
def test_links_and_anchors_resolve(page):
    def list_anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for link in re.findall(
        r"\]\((?!\w+://)([^)\s]+)\)", re.sub(r"`[^`\n]+`", "", read_prose(page))
    ):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_schema_setting_is_documented():
    """By its dotted key, or by its own name on a page that names its section."""
    words = [set(re.findall(r"\w+", " ".join(list_code_spans(page)))) for page in PAGES]
    keys = [key.split(".") for key in iter_keys(StudySchema)]
    assert [key for key in keys if not any({key[0], key[-1]} <= page for page in words)] == []
