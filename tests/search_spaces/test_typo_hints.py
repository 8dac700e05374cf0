"""Pasted and mistyped input gives the clean result, or a message that names the cause."""

import re

import pytest

from avsweep.search_spaces.errors import BadInput

SEARCH = "search: {space: {train.lr: [1, 2], model.n1: [1]}}\n"


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("keep.checkpoints: 2\nkeep: {weights: All}", "keep: {checkpoints: 2}"),
        ("search.hours: 1.5\nsearch.space.a.b: [1]", "search: {hours: 1.5, space: {a.b: [1]}}"),
        (
            "search.space.a.b: [1]\nsearch.early_stopping: Off",
            "search: {early_stopping: null, space: {a.b: [1]}}",
        ),
        (
            "search: {space: {a: {b: {low: 1, high: 2}}}}",
            "search: {space: {a.b: {low: 1, high: 2}}}",
        ),
        ("ablations: {t: {grid: {a: {b: [1,5]}}}}", "ablations: {t: {grid: {a.b: [1, 5]}}}"),
        ("train.clip_norm: null", "train: {clip_norm: null}"),
        ("seeds: [1,2,3,4, 5]", "seeds: [1, 2, 3, 4, 5]"),
        ("resources: {workers: null, parallel: '2'}", "resources: {parallel: 2}"),
        ("storage: S3://bucket/Runs//", "storage: s3://bucket/Runs"),
        ("data.test: [..\\sets\\a, s3://b/c/]", "data.test: [../sets/a, s3://b/c]"),
        ("seeds: 2  # “two”，as before：\u00a0", "seeds: 2"),
    ],
)
def test_alternative_spellings_are_equivalent(load, typed, clean):
    assert load(typed) == load(clean)


def test_names_may_contain_typographic_characters(load):
    study = load("name: 消融：门控，二\nablations: {v1.5: {arms: {“no” A\u00a0B：1: {a: 1}}}}")
    assert study.name == "消融：门控，二"
    assert list(study.ablations["v1.5"].arms) == ["“no” A\u00a0B：1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```yaml\nseeds: 2\n```", "In line 3, remove the lines of backticks"),
        ("train:\n\tepochs: 2", "In line 4, use spaces instead of the tab"),
        ("preset:\u00a0tiny\nseeds: 2", "In line 3, retype its no-break"),
        ("train:\n\u00a0\u00a0epochs: 2", "line 4: '\\xa0\\xa0epochs'; retype its no-break"),
        ("storage: runs\u00a0", "line 3: 'runs\\xa0'; retype its no-break"),
        ("storage: “runs”", "line 3: '“runs”'; use straight quotes"),
        ("preset：tiny\nseeds: 2", "In line 3, use : and a space instead of the full-width colon"),
        ("keep:\n  weights：2", "instead of the full-width colon"),
        ("seeds: [1，2]", "instead of the full-width comma"),
        (SEARCH + "search.hours: 1,5", "got '1,5'; write a number as in 1.5"),
        ("train: {lr: 0,001}", "line 3: 0,001; write a number as in 1.5"),
        ("search: {space: {a: [0,01]}}", "line 3: 0,01; write a number"),
        ("search: {space: {a: [0,5, 1,5]}}", "line 3: 0,5; write a number"),
        ("seeds: 0, 1, 2", "write a list in brackets"),
        ("resources: {workers:2}", "write `key: value`"),
        ("resources: {workers: None}", "write null"),
        ("keep: {weights: true}", "keep.weights: expected a number, got true"),
        ("keep: all", "keep: expected a mapping"),
        ("keep: {weights: 2}\nkeep.weights: 3", "keep.weights is set twice"),
        (SEARCH + "search.hours: 0", "search.hours: Input should be greater than 0"),
        (SEARCH + "search.early_stopping: asha", "expected true, false or {grace_epochs"),
        ("search: {hours: 2}", "search.space is missing"),
        ("storage: D:\\runs", "is a Windows path"),
        ('storage: "..\\data"', "write a path with /"),
        ('storage: "..\\runs"', "write a path with /"),
        ("storage: $SCRATCH/runs", "only a shell expands"),
        ("storage: None", "write null"),
        ("data.test: ''", "data.test: '' is empty"),
        ("storage: s3:/bucket/runs", "neither a directory nor an s3://"),
        ("storage: s3://", "neither a directory nor an s3://"),
        ("data.test: [a, https://example.org/set]", "neither a directory nor an s3://"),
        ("seeds: 2\n---\nseeds: 3", "expected a single document"),
        ("seeds: !!int two", "not valid YAML"),
    ],
)
def test_typos_get_hints(load, text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        load(text)


def test_non_utf8_encoding_is_reported(load):
    with pytest.raises(BadInput, match="UTF-8"):
        load("name: 消融实验", encoding="gbk")


@pytest.mark.parametrize("value", ["0", "best", "1.5", "null", "[1]"])
def test_count_or_all_has_one_message(load, value):
    with pytest.raises(
        BadInput, match=r"\Akeep.checkpoints: expected a count .*, or all, got .*\Z"
    ):
        load(f"keep: {{checkpoints: {value}}}")


@pytest.mark.parametrize(
    ("text", "override", "clean"),
    [
        ("resources: {workers: 2}", "resources.workers=null", ""),
        ("keep.weights: 2", "keep=null", ""),
        ("model.n1: 2", "model=null", ""),
        ("", "seeds = 3", "seeds: 3"),
        ("", "data.test=take #2: b", "data.test: 'take #2: b'"),
        ("", "data.test=2024", "data.test: '2024'"),
        ("", "data.test=[a, b/]", "data.test: [a, b]"),
        ("", "storage=S3://bucket/", "storage: s3://bucket"),
        ("a: {b.c: 1}\na.b: {d: 2}", "a.b.c=3", "a.b: {c: 3, d: 2}"),
        (SEARCH, "search.space.model.n1=null", "search: {space: {train.lr: [1, 2]}}"),
        ("ablations: {t: {vary: {a: [1]}}}", "ablations.t=null", ""),
        (
            "ablations: {t: {arms: {x: {a: 1}}}}",
            "ablations.t.arms.x.a=null",
            "ablations: {t: {arms: {x: {a: null}}}}",
        ),
    ],
)
def test_override_equals_the_edit(load, text, override, clean, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load(text, override) == load(clean)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seeds=[1,", "2]"], "unclosed bracket; quote an argument that contains spaces"),
        (["data.path=my", "corpus"], "'corpus' is not of the form KEY=VALUE; quote an argument"),
        (["storage="], "'storage=' is not of the form"),  # from a variable that was not set
        (["seeds＝3"], "full-width"),
        (["seeds=0,1,2"], "write a list in brackets"),
        (["storage=“runs”"], "straight quotes"),
    ],
)
def test_split_or_mistyped_override_is_reported(load, overrides, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        load("", *overrides)
