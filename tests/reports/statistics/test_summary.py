import math
from dataclasses import replace

import numpy as np
import pytest

from avsweep.reports.content.findings import format_caveats, format_effect_label, format_findings
from avsweep.reports.content.scores_table import build_scores_table
from avsweep.reports.content.tables import build_seeds_table
from avsweep.reports.results import Run
from avsweep.reports.statistics.summary import compute_mean_ranks, summarize_table


@pytest.fixture
def sim(simulation):
    return simulation()


def build_summary(sim, table, **fields):
    return summarize_table(table, sim.build_results(table, **fields))


def get_effects(summary):
    return {format_effect_label(effect, summary): effect for effect in summary.effects}


def test_failed_seed_is_shown_and_excluded_from_means(sim):
    table = sim.build_named_table({"a": -1})
    baseline, arm = table.arms
    arm.runs[1] = replace(arm.runs[1], state="diverged", scores=sim.simulate_scores(-40))
    summary = build_summary(sim, table)
    ours, theirs = ([a.runs[s].scores["si_snri"].mean() for s in (0, 2)] for a in (arm, baseline))
    row = summary.rows[1]
    assert (summary.baseline.seeds, row.seeds) == (3, 2)
    assert row.means["si_snri"] == pytest.approx(np.mean(ours))
    assert row.differences["si_snri"].per_seed == pytest.approx(np.subtract(ours, theirs))
    assert build_seeds_table(summary).columns[2].cells[1] == "diverged"
    assert any("both arms finished" in note for note in format_caveats(summary))


def test_unscored_clip_is_dropped_from_all_arms_per_metric(sim):
    table = sim.build_named_table({"a": -1})
    table.arms[1].runs[0].scores.loc[3, "pesq"] = np.nan
    summary = build_summary(sim, table)
    scores = [run.scores for run in table.arms[0].runs]
    assert summary.baseline.means["pesq"] == pytest.approx(
        np.mean([s["pesq"].drop(3) for s in scores])
    )
    assert summary.baseline.means["sdri"] == pytest.approx(np.mean([s["sdri"] for s in scores]))
    assert "Unscored, and left out of every arm: 1 clip for PESQ." in format_caveats(summary)


def test_clips_pair_by_id_and_exclude_degraded_video(simulation):
    sim = simulation(damage=["blur"])
    table = sim.build_named_table({"a": 0})
    for seed, run in enumerate(table.arms[0].runs):
        table.arms[1].runs[seed] = replace(run, scores=run.scores.sample(frac=1, random_state=seed))
    summary = build_summary(sim, table)
    assert summary.rows[1].differences["si_snri"].identical
    assert summary.matrix.scores.shape == (2, 3, len(sim.clips))


def test_findings_follow_the_corrected_p(sim):
    summary = build_summary(sim, sim.build_named_table({"worse": -1, "same": 0, "better": 1}))
    worse, same, better = format_findings(summary)
    assert ("costs" in worse, "inconclusive" in same, "gains" in better) == (True, True, True)
    smallest = min(summary.non_baseline_rows, key=lambda row: row.p_holm)
    assert min(r.differences["si_snri"].p for r in summary.non_baseline_rows) * 3 == smallest.p_holm
    uncertain = replace(summary, rows=[replace(row, p_holm=0.06) for row in summary.rows])
    assert all("inconclusive" in sentence for sentence in format_findings(uncertain))


def test_increase_is_cost_where_lower_is_better(sim):
    cer = sim.build_results().metrics[-1]
    summary = build_summary(sim, sim.build_named_table({"a": -2}), metrics=[cer])
    assert "costs 0.049 in CER (0.046 to 0.053;" in format_findings(summary)[0]
    assert build_scores_table(summary).columns[1].heading == "CER↓"
    assert build_scores_table(summary).columns[1].bold == {0}


def test_one_seed_and_few_speakers_claim_nothing(simulation):
    sim = simulation(seeds=1, speakers=3)
    summary = build_summary(sim, sim.build_named_table({"a": -3}))
    assert math.isnan(summary.rows[1].p_holm)
    assert "with this one seed" in format_findings(summary)[0]
    one_seed, few_speakers = format_caveats(summary)
    assert "these checkpoints only" in one_seed
    assert "these speakers only" in few_speakers


def test_arms_that_skip_a_varied_stage_get_caveat(sim):
    baseline = sim.build_arm("baseline", {"refine.loss.pesq": 0.1, "fusion.alpha": 0.0})
    arm = sim.build_arm("no PESQ", {"refine.loss.pesq": 0, "fusion.alpha": 0.0}, runs=baseline.runs)
    baseline, arm = (replace(a, skipped_stages=["refine"]) for a in (baseline, arm))
    keys = {"varied": ["refine.loss.pesq"], "rechosen": ["fusion.alpha"]}
    summary = build_summary(sim, replace(sim.build_named_table({}), arms=[baseline, arm], **keys))
    assert "both skip the refine stage" in format_findings(summary)[0]
    assert "have no effect there" in format_caveats(summary)[-1]


def test_effects_of_a_grid_with_three_levels(sim):
    levels = {"model.gga": [True, False], "model.n1": [1, 2, 4]}
    table = sim.build_grid(levels, lambda gga, n1: 2 * gga + n1 + 3 * (gga and n1 == 4))
    effects = get_effects(build_summary(sim, table))
    assert {name: e.difference.estimate for name, e in effects.items()} == pytest.approx(
        {"gga on": 3, "n1 1→2": 1, "n1 1→4": 4.5, "gga on × n1 1→2": 0, "gga on × n1 1→4": 3},
        abs=0.15,
    )
    assert [name for name, e in effects.items() if e.p_holm >= 0.05] == ["gga on × n1 1→2"]


def test_missing_cell_does_not_leak_one_effect_into_another(sim):
    table = sim.build_grid({"m.a": [False, True], "m.b": [False, True]}, lambda a, b: a + 5 * b)
    table.arms[1].runs[:] = [Run(seed, "pending") for seed in sim.seeds]
    summary = build_summary(sim, table)
    effects = get_effects(summary)
    assert effects["a on"].difference.estimate == pytest.approx(1, abs=0.15)
    assert effects["a on × b on"].difference is None
    assert any(line.startswith("In 1 of the 2 combinations") for line in format_findings(summary))


def test_baseline_outside_the_grid_is_no_cell(sim):
    table = sim.build_grid({"m.a": [1, 2], "m.b": [[1], None]}, lambda a, b: a)
    table.arms[0] = replace(table.arms[0], name="a=2 b=null", is_baseline=False)
    table.arms.append(sim.build_arm("baseline", {"m.a": 3, "m.b": None}, gain=9))
    effect = get_effects(build_summary(sim, table))["a 1→2"]
    assert effect.difference.estimate == pytest.approx(1, abs=0.15)


def test_mean_rank_follows_direction_and_shares_ties(sim):
    pesq, cer = sim.build_results().metrics[2:]
    rows = [(3, 0.3), (3, 0.1), (2, 0.2), (math.nan, math.nan)]
    ranks = compute_mean_ranks([{"pesq": a, "cer": b} for a, b in rows], [pesq, cer])
    assert ranks == pytest.approx([2, 1, 2.5, math.nan], nan_ok=True)


def test_arm_that_ignores_video_is_flagged(sim):
    table = sim.build_named_table({"blind": -1, "audio only": -1, "seeing": 0})
    table.arms[2] = replace(table.arms[2], is_audio_only=True)
    for run in table.arms[1].runs + table.arms[2].runs:
        run.scores["si_snri_wrong_lips"] = run.scores["si_snri"]
    assert format_caveats(build_summary(sim, table)) == [
        "Little or no use of the video, by the wrong-lips control: “blind”."
    ]
