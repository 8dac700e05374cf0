"""Random studies from fixed seeds."""

import json
import random

import pytest

from avsweep.search_spaces import yaml_io
from avsweep.search_spaces.dotted_keys import flatten_config, nest_config
from avsweep.search_spaces.errors import BadInput
from avsweep.search_spaces.loader import TEMPLATE_PATH, read_document

pytestmark = pytest.mark.parametrize("seed", range(4))

WORDS = ["on", "no", "null", "1e-3", "0.10", "010", "1,5", "2027-01-02", "a: b", "# c", "消融", "="]
WORDS += ["“x”", " x", "x\u00a0", "\u3000x", "it's", "[a]", "~", "", "a\nb", "<<", "0,01"]


def sample_scalar(rng):
    number = rng.uniform(-1, 1) * 10 ** rng.randint(-20, 20)
    return rng.choice(
        [number, 10.0 ** rng.randint(-9, 20), rng.randint(-9, 9), True, None, rng.choice(WORDS)]
    )


def sample_tree(rng, depth=3):
    kind = rng.randrange(3) if depth else 0
    if kind == 1:
        return [sample_tree(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 2:
        return {word: sample_tree(rng, depth - 1) for word in rng.sample(WORDS, rng.randrange(4))}
    return sample_scalar(rng)


def sample_settings(rng):
    """Return a random study, by dotted key."""
    keys = [f"{a}.{b}.{c}" for a in ("coarse", "refine") for b in "mt" for c in "xyz"]
    values = {
        key: rng.choice([sample_scalar(rng), [sample_scalar(rng)]]) for key in rng.sample(keys, 5)
    }
    values |= {f"search.space.{key}": [sample_scalar(rng)] for key in rng.sample(keys, 2)}
    values |= {f"ablations.t.grid.{key}": [1, sample_scalar(rng)] for key in rng.sample(keys, 2)}
    numbers = ["search.trials", "search.hours", "search.early_stopping.grace_epochs", "seeds"]
    numbers += ["keep.checkpoints", "resources.workers"]
    return values | {key: rng.randint(1, 9) for key in rng.sample(numbers, 4)}


def nest_randomly(values, rng):
    """Return `values` in random order, with each dot either kept or turned into nesting."""
    blocks = {"": {}}  # a section may not be opened twice
    for key in rng.sample(list(values), len(values)):
        sections = [key[: at + 1] for at, letter in enumerate(key) if letter == "."]
        # A table's name may hold dots, so a level must follow it.
        chosen = [s for s in sections if s == "ablations.t." or rng.random() < 0.5]
        opened = max((s for s in chosen if s in blocks), key=len, default="")
        for section in [s for s in chosen if len(s) > len(opened)]:
            blocks[section] = blocks[opened][section.removeprefix(opened)[:-1]] = {}
            opened = section
        blocks[opened][key.removeprefix(opened)] = values[key]
    return yaml_io.dump_yaml(blocks[""])


def test_dump_and_load_round_trip(seed):
    rng = random.Random(seed)
    for _ in range(60):
        value = {"root": sample_tree(rng)}
        assert repr(yaml_io.parse_yaml(yaml_io.dump_yaml(value))) == repr(value)


def test_dotted_and_nested_keys_are_equivalent(load, seed):
    rng = random.Random(seed)
    for _ in range(10):
        values = sample_settings(rng)
        assert flatten_config(nest_config(values)) == values
        assert load(nest_randomly(values, rng)) == load(yaml_io.dump_yaml(nest_config(values)))


def test_overrides_equal_edits_and_survive_being_saved(load, seed, tmp_path):
    rng = random.Random(seed)
    for _ in range(8):
        values, changes = (
            sample_settings(rng),
            dict(rng.sample(list(sample_settings(rng).items()), 6)),
        )
        overrides = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
        edited = load(yaml_io.dump_yaml(nest_config(values | changes)))
        assert load(nest_randomly(values, rng), *overrides) == edited
        saved = yaml_io.dump_yaml(read_document(tmp_path / "study.yaml", overrides, {}))
        assert load(saved, head="") == edited


def test_corrupted_file_loads_or_raises_bad_input(load, seed):
    rng, outcomes = random.Random(seed), set()
    lines = (line.partition("#")[0].rstrip() for line in TEMPLATE_PATH.read_text().splitlines())
    clean = "\n".join(filter(None, lines))
    for _ in range(25):
        at = rng.randrange(len(clean))
        typo = rng.choice([*":,.[]{}&*!|>'\"\t\n -?%\u00a0：", ""])
        try:
            outcomes.add(type(load(clean[:at] + typo + clean[at + rng.randrange(3) :], head="")))
        except BadInput:
            outcomes.add(BadInput)
    assert len(outcomes) == 2
