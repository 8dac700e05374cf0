import pytest

from avsweep.search_spaces.errors import BadInput

TEN = list(range(10))


def format_grid(keys):
    return "{" + ", ".join(f"k{n}: {TEN}" for n in range(keys)) + "}"


def format_tables(count):
    others = ", ".join(f"t{n}: *t" for n in range(1, count))
    return f"ablations: {{t0: &t {{grid: {format_grid(3)}}}, {others}}}\n"


PAST = {
    "bytes": ("#" * 1_000_000, "at most 1,000,000 bytes"),
    "one long text many times": (
        f"a: &a {'x' * 2000}\nb: [{'*a, ' * 600}]",
        "1,000,000 characters",
    ),
    "values": (f"a: [{'1,' * 400_000}]", "at most 100,000 lines or values"),
    "brackets": ("a: " + "[" * 40 + "]" * 40, "over 32 levels"),
    "more brackets than Python's stack": ("a:\n " + "- " * 3000 + "1", "over 32 levels"),
    "dots": ("a" + ".a" * 40 + ": 1", "over 32 levels"),
    "cells": (f"ablations: {{t: {{grid: {format_grid(9)}}}}}", "has 1,000,000,000 arms"),
    "arms": (format_tables(6), "have 6,000 arms; the maximum is 5,000"),
    "seeds": (format_tables(3) + "seeds: 100", "300,100 trainings"),
    "searches": (
        f"search: {{trials: 300, space: {{a: [1]}}}}\nablations.t: "
        f"{{retune: on, grid: {format_grid(3)}}}",
        "301,301 trainings; the maximum is 250,000",
    ),
    "choices": (f"search.space.a: {list(range(1001))}", "at most 1000 items, not 1001$"),
}


@pytest.mark.parametrize("name", PAST)
def test_study_above_limit_is_rejected(load, name):
    text, message = PAST[name]
    with pytest.raises(BadInput, match=message):
        load(text)


def test_study_at_limits_loads(load):
    assert len(load(format_tables(5) + "seeds: 49").ablations) == 5


def test_override_cannot_nest_deeper(load):
    with pytest.raises(BadInput, match="over 32 levels"):
        load("", "a." * 5000 + "a=1")
