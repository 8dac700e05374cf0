"""The methods section, generated from the results."""

from collections import Counter

from ...search_spaces.formatting import format_count, format_duration
from ..formatting import format_si_prefix, join_words, quote_name, serialize_setting
from ..results import Search, StudyResults

_SAMPLER_NAMES = {
    "auto": "Bayesian optimisation with a Gaussian process on the trials' ranks",
    "tpe": "Optuna's TPE",
    "gp": "Optuna's Gaussian-process sampler",
    "random": "Random sampling",
}


def format_methods(results: StudyResults) -> dict[str, str]:
    """Return the text of each paragraph, by its heading."""
    parts = {
        "Data": _describe_data(results),
        "Test sets": _describe_test_sets(results),
        "Training": _describe_training(results),
        "Search": _describe_searches(results),
        "Metrics": _describe_metrics(results),
        "Statistics": _describe_statistics(results),
        "Compute": _describe_compute(results),
    }
    return {heading: " ".join(sentences) for heading, sentences in parts.items() if sentences}


def _format_sentence(text: str) -> str:
    return f"{text.rstrip('.')}." if text else ""


def _describe_data(results: StudyResults) -> list[str]:
    data = results.data
    kind = "synthetic data set" if data.synthetic else "data set"
    sentences = [
        f"The {split} data is {'; and '.join(origins)}." for split, origins in data.origins.items()
    ] or [f"We used the {kind} {quote_name(data.name)}, split by {data.split_by}."]
    sizes = {"clip": data.clips, "speaker": data.speakers, "mixture": data.mixtures}
    for split, fingerprint in data.fingerprints.items():
        facts = [format_count(size[split], noun) for noun, size in sizes.items() if size.get(split)]
        facts.append(f"the fingerprint {fingerprint[:12]}")
        sentences.append(f"The {split} split has {join_words(facts)}.")
    if data.test_speakers_seen:
        sentences.append("Test speakers were seen in training.")
    elif data.speakers_identified:
        sentences.append("No test speaker was seen in training.")
    else:
        sentences.append(
            "No test speaker has the name of a training speaker; voices were not compared."
        )
    return [*sentences, *data.notes, _format_sentence(data.mixing)]


def _describe_test_sets(results: StudyResults) -> list[str]:
    sentences = []
    for test_set in filter(lambda test_set: test_set.name, results.test_sets):
        sentences.append(
            f"{quote_name(test_set.name)} has {format_count(test_set.mixtures, 'mixture')} of "
            f"{format_count(test_set.speakers, 'speaker')} from {'; and '.join(test_set.origins)}."
        )
        sentences += [f"Its simulated mixtures have {test_set.mixing}"] * bool(test_set.mixing)
    return sentences


def _describe_training(results: StudyResults) -> list[str]:
    seeds = f"{format_count(len(results.seeds), 'seed')} ({', '.join(map(str, results.seeds))})"
    sentences = [
        f"The recipe was {results.recipe} with the preset {results.preset}; best.yaml holds the"
        " baseline's settings."
        if results.best_yaml
        else f"The recipe was {results.recipe} with the preset {results.preset}.",
        f"Each arm was given {seeds}, without pruning.",
    ]
    arms = [arm for table in results.tables for arm in table.arms if arm.kind == "trained"]
    if others := {f"{quote_name(a.name)} {a.recipe} ({a.preset})": None for a in arms if a.recipe}:
        sentences.append(
            "These arms had their own recipe or preset, and the baseline's data: "
            f"{join_words(others)}."
        )
    if results.monitors:
        rules = join_words(f"{monitor} ({stage})" for stage, monitor in results.monitors.items())
        sentences.append(f"Checkpoints were chosen on validation by {rules}.")
    if audio_only := {quote_name(arm.name): None for arm in arms if arm.is_audio_only}:
        sentences.append(
            f"Without video, the two outputs of {join_words(audio_only)} were assigned to the "
            "speakers in the order with the higher SI-SNR against the references."
        )
    states = Counter(run.state for arm in arms for run in arm.runs)
    if states.keys() - {"complete"}:
        state_counts = join_words(f"{count} {state}" for state, count in states.items())
        sentences.append(
            f"The runs of all tables are {state_counts}; only complete ones are averaged."
        )
    for table in results.tables:
        if table.rechosen:
            sentences.append(
                f"In {quote_name(table.name)}, each arm that does not set "
                f"{join_words(table.rechosen)} had"
                " the choice made again on validation."
            )
    return sentences


def _describe_searches(results: StudyResults) -> list[str]:
    sentences = _describe_search(results.search, results.seeds) if results.search else []
    if results.retuned:
        sentences.append(
            f"The search was repeated for {join_words(map(quote_name, results.retuned))}."
        )
    return sentences


def _describe_search(search: Search, seeds: list[int]) -> list[str]:
    goal = f"maximise {join_words(search.objectives)}"
    sampler = _SAMPLER_NAMES.get(search.sampler, f"The Optuna sampler {search.sampler}")
    reuse = "which the tables use too" if search.seed in seeds else "which no table uses"
    sentences = [
        f"{sampler} chose {format_count(len(search.trials), 'trial')} over "
        f"{join_words(search.keys)} to {goal} on validation, training with seed {search.seed}, "
        f"{reuse}."
    ]
    if pruned := list(search.trials["state"]).count("pruned"):
        sentences.append(f"{format_count(pruned, 'trial')} ended early, by ASHA or on request.")
    if search.spent_budget:
        sentences.append(f"The trials used the epochs of {search.spent_budget:.3g} full trainings.")
    if search.study_trial is not None and search.contains_study_values:
        sentences.append(f"Trial {search.study_trial} had the study's own settings.")
    if search.overrides:
        pairs = (f"{key} = {serialize_setting(value)}" for key, value in search.overrides.items())
        sentences.append(f"The search alone used {join_words(pairs)}.")
    if search.constraints:
        limits = (
            f"{name} ≤ {format_si_prefix(limit)}" for name, limit in search.constraints.items()
        )
        sentences.append(f"Trials were held to {join_words(limits)}.")
    if search.winner is not None:
        sentences.append(
            f"Trial {search.winner}, the best by {search.objectives[0]}, became the baseline."
        )
    return sentences


def _describe_metrics(results: StudyResults) -> list[str]:
    sentences = [f"Scores are on the test split, against the {results.reference} reference."]
    sentences += [f"{m.label}: {_format_sentence(m.definition)}" for m in results.metrics]
    ordered = [
        m.label for m in results.metrics if m.name.partition("_")[0] in ("sdr", "sdri", "pesq")
    ]
    if ordered:
        sentences.append(
            f"For {join_words(ordered)} the reference and the estimate are passed in the standard"
            " order; the code of some papers swaps them, so their figures may differ."
        )
    sentences.append(
        "A clip whose reference cannot be scored is left out of every arm, and an estimate that"
        " cannot be scored gets the metric's floor."
    )
    return sentences


def _describe_statistics(results: StudyResults) -> list[str]:
    if all(len(table.arms) < 2 for table in results.tables):
        return []
    speakers = "the jackknife variance over speakers (or mixtures, where a table says so)"
    if len(results.seeds) < 2:
        return [
            f"Differences are paired by clip. With one seed, a 95% interval rests on {speakers}"
            " alone and describes these checkpoints only; no significance is claimed."
        ]
    test_set = results.test_sets[0].name
    scope = f" on {quote_name(test_set)}" if len(results.test_sets) > 1 else ""
    return [
        "Differences are paired by seed and clip. A 95% interval combines the variance between"
        f" seeds with {speakers}, each with its own t quantile. Significance is claimed only for"
        f" {results.metrics[0].label}{scope}, at 5% after Holm's correction over a table's arms "
        "(or a grid's effects). The intervals themselves are not corrected."
    ]


def _describe_compute(results: StudyResults) -> list[str]:
    compute = results.compute
    hardware = f" on {compute.hardware}" if compute.hardware else ""
    sentences = [
        f"{format_count(compute.trainings, 'training')} took {format_duration(compute.seconds)} of "
        "worker"
        f" time{hardware}."
    ]
    if compute.seconds_shared:
        sentences.append(f"Sharing stages saved {format_duration(compute.seconds_shared)}.")
    if compute.seconds_pruned:
        sentences.append(f"Pruning saved an estimated {format_duration(compute.seconds_pruned)}.")
    if compute.versions:
        versions = "; ".join(
            f"{name} {join_words(used)}" for name, used in compute.versions.items()
        )
        sentences.append(f"Versions that the stages ran with: {versions}.")
    if compute.unversioned_stages:
        stages = format_count(compute.unversioned_stages, "earlier stage")
        sentences.append(f"No versions were recorded for {stages}.")
    if results.versions:
        versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
        commit = f", at commit {results.commit}" if results.commit else ""
        sentences.append(f"The study's last run used {versions}{commit}.")
    return sentences
