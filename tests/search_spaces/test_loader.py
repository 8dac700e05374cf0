import pytest

from avsweep.search_spaces import yaml_io
from avsweep.search_spaces.dotted_keys import format_settings
from avsweep.search_spaces.errors import BadInput
from avsweep.search_spaces.loader import find_study, load_study


def test_small_floats_stay_floats(load):
    assert load("train: {lr: 1e-3}").settings["train.lr"] == 0.001
    assert load("", "train.lr=0.00001").settings["train.lr"] == 1e-5
    assert yaml_io.parse_yaml(yaml_io.dump_yaml({"lr": 1e-5})) == {"lr": 1e-5}


def test_names_stay_as_typed(load):
    names = ["on", "off", "no", "true", "null", "0.10", "2027-01-02"]
    arms = "".join(f"      {name}: {{model.n1: 1}}\n" for name in names)
    study = load(f"name: 1.10\nablations:\n  1:\n    arms:\n{arms}")
    assert study.name == "1.10"
    assert list(study.ablations["1"].arms) == names


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_parse_equally(load, encoding):
    assert load("name: 消融\r\nseeds: 2\r\n", encoding=encoding) == load("name: 消融\nseeds: 2\n")


def test_quoted_count_and_empty_name_parse(load):
    assert load("name:\nseeds: '2'") == load("seeds: 2")


def test_anchors_and_merges_parse(load):
    study = load("ablations: {t: {arms: {a: &a {model.n1: 1}, b: {<<: *a, model: {n2: 0}}}}}")
    assert study.ablations["t"].arms["b"] == {"model.n1": 1, "model.n2": 0}


def test_paths_resolve_against_file_or_current_directory(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    study = load("ablations: {t: {vary: {data.noise: [hum, simulated]}}}", "data.rirs=rooms")
    assert study.settings["data.path"] == str(tmp_path / "corpus")
    assert load("tracking: sqlite:///runs.db").tracking == f"sqlite:///{tmp_path}/runs.db"
    assert study.settings["data.rirs"] == str(tmp_path / "elsewhere" / "rooms")
    assert study.ablations["t"].vary["data.noise"] == [str(tmp_path / "hum"), "simulated"]


def test_overrides_reach_dotted_keys(load):
    study = load(
        "search: {space: {train.lr: {low: 0.1, high: 1}}}\nablations: {t: {grid: {a.b: [1]}}}",
        "search.space.train.lr.high=2",
        "search.space.model.n1=[1, 2]",
        "search.overrides.train.epochs=2",
        "ablations.t.grid.a.b=[3, 4]",
        "seeds=[5, 7]",
    )
    assert study.search.space["train.lr"].high == 2
    assert study.search.space["model.n1"].choices == [1, 2]
    assert study.search.overrides == {"train.epochs": 2}
    assert study.ablations["t"].grid == {"a.b": [3, 4]}
    assert study.seeds == [5, 7]


def test_override_removes_a_section(load):
    assert load("search: {space: {a: [1]}}", "search=null").search is None


def test_designs_expand_into_arms(load):
    study = load("ablations: {g: {grid: &l {a: [1, 2], b: [3, 4]}}, v: {vary: *l}}")
    grid, vary = ([c for _, c in ablation.list_changes()] for ablation in study.ablations.values())
    assert grid == [{"a": 1, "b": 3}, {"a": 1, "b": 4}, {"a": 2, "b": 3}, {"a": 2, "b": 4}]
    assert vary == [{"a": 1}, {"a": 2}, {"b": 3}, {"b": 4}]


def test_labels_use_shortest_unique_suffix():
    values = {"model.gga": False, "coarse.train.lr": 1e-3}
    assert format_settings(values, ["refine.train.lr"]) == "gga=off coarse.train.lr=0.001"


BOMB = "a0: &a0 [0, 0, 0, 0]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {n1: 1}\nseeds: 2\nmodel: {n2: 1}", "duplicate key 'model' in lines 3 and 5"),
        ("model: {n1: 1}\nmodel.n1: 2", "model.n1 is set twice"),
        ("train:\n\tepochs: 2", "line 4"),
        ("search: {trails: 3, space: {a: [1]}}", "did you mean 'search.trials'"),
        ("ablations: {t: {gird: {a: [1]}}}", "did you mean 'ablations.t.grid'"),
        ("search: {space: {a: {low: 2, high: 1}}}", "search.space.a: low=2 must not exceed"),
        ("search: {space: {a: {low: 0, high: 1, log: true}}}", "requires low > 0"),
        ("search: {space: {a: 3}}", "a list of choices"),
        ("search: {space: {a: [1]}}\nseeds: [0, 1000]", "contains search.seed"),
        ("ablations: {t: {grid: {a: [1]}, vary: {a: [1]}}}", "exactly one of"),
        ("ablations: {t: {arms: {baseline: {a: 1}}}}", "is reserved for the arm without overrides"),
        ("ablations: {t: {vary: {a: [1]}, retune: true}}", "requires a search"),
        (
            f"ablations: {{t: {{grid: {{{', '.join(f'k{n}: [0, 1]' for n in range(40))}}}}}}}",
            "the maximum is",
        ),
        ("seeds: 0", "a count from 1"),
        ("seeds: [1, 1]", "twice"),
        ("name: ../up", "not a valid directory name"),
        ("a: &a [*a]", "over 32 levels"),
        (BOMB, "over 100,000 values"),
        ("a: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_studies_are_reported(load, text, message):
    with pytest.raises(BadInput, match=message):
        load(text)


def test_missing_study_lists_the_built_in_ones():
    with pytest.raises(BadInput, match="demo"):
        find_study("dmeo")


@pytest.mark.parametrize(
    "text",
    [
        "evaluate: {test_sets: {own: {}, v1.5: {path: set, noise: null}}}",
        "evaluate.test_sets:\n  own:\n  v1.5: {path: set, noise: null}",
        "evaluate.test_sets.own: {}\nevaluate: "
        "{test_sets.v1.5.path: set, test_sets.v1.5.noise: null}",
    ],
)
def test_test_sets_keep_their_names_and_order_in_any_form(tmp_path, text):
    (file := tmp_path / "study.yaml").write_text(f"recipe: gaanet\n{text}")
    study = load_study(file)
    expected = [("own", {}), ("v1.5", {"path": str(tmp_path / "set"), "noise": None})]
    assert (list(study.test_sets.items()), study.settings) == (expected, {})
    assert list(load_study(file, ["evaluate.test_sets.v1.5=null"]).test_sets) == ["own"]
