"""Simulated results, with known effects, for every test of the reports."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest

from avsweep.reports.results import (
    Arm,
    AudioSample,
    Compute,
    Data,
    Metric,
    Run,
    Search,
    StudyResults,
    Table,
)

METRICS = [
    Metric("si_snri", "SI-SNRi", "dB", True, 2, "SI-SNR less that of the mixture"),
    Metric("sdri", "SDRi", "dB", True, 2, "BSS-eval SDR less that of the mixture"),
    Metric("pesq", "PESQ", "", True, 2, "Wide-band, at 16 kHz"),
    Metric("cer", "CER", "", False, 3, "Edit distance over the reference's length"),
]
HOSTILE = [
    "=1+1",
    "<script>alert(1)</script>",
    "_a|b 50% & $x^$ #{c}~\\d",
    "[bold]*中文* é\n\x1b[31m",
    "@home",
    "-minus",
]


class Simulation:
    """Builds results piece by piece. All of its arms share one set of test clips."""

    def __init__(self, mixtures=24, speakers=8, seeds=3, damage=(), epochs=6):
        self.rng = np.random.default_rng(0)
        self.seeds = list(range(seeds))
        self.damage, self.epochs = damage, epochs
        names = [f"s{n}" for n in range(speakers)] if isinstance(speakers, int) else speakers
        self.names = names
        pairs = [self.rng.choice(len(names), 2, replace=False) for _ in range(mixtures)]
        ratios = self.rng.uniform(-5, 5, mixtures)
        self.clips = pd.DataFrame(
            {
                "mixture": mixture,
                "target": target,
                "speaker": names[pair[target]],
                "talkers": [names[n] for n in pair],
                "ratio_db": ratios[mixture] * (1 - 2 * target),
            }
            for mixture, pair in enumerate(pairs)
            for target in (0, 1)
        )
        self.difficulty = self.rng.normal(0, 1, 2 * mixtures) - 0.3 * self.clips["ratio_db"]

    def simulate_scores(self, level):
        frames = []
        for loss, condition in enumerate(["clean", *self.damage]):
            snr = level - loss + self.difficulty + self.rng.normal(0, 0.2, len(self.clips))
            frames.append(
                self.clips.assign(
                    condition=condition,
                    si_snri=snr,
                    sdri=snr + 0.2,
                    pesq=1 + snr / 6,
                    cer=0.5 - snr / 40,
                    si_snri_wrong_lips=np.nan if loss else snr - 20,
                )
            )
        return pd.concat(frames, ignore_index=True)

    def build_run(self, seed, level):
        level += self.rng.normal(0, 0.03)
        epochs = np.arange(1, self.epochs + 1)
        rise = level * (1 - np.exp(-4 * epochs / self.epochs)) + self.rng.normal(
            0, 0.1, len(epochs)
        )
        curves = {"epoch": epochs, "train_loss": -rise - 0.5, "loss": -rise, "si_snri": rise}
        return Run(
            seed,
            "complete",
            curves=pd.DataFrame({"stage": "train", **curves}),
            validation={"loss": -level, "si_snri": level},
            scores=self.simulate_scores(level),
        )

    def build_arm(self, name, values=None, gain=0.0, **fields):
        runs = [self.build_run(seed, 10 + gain) for seed in self.seeds]
        size = 1 + gain / 10
        arm = Arm(name, values or {}, int(3.3e6 * size), int(19.8e9 * size), runs)
        return replace(arm, is_baseline=name == "baseline", **fields)

    def build_named_table(self, gains, name="arms"):
        arms = [self.build_arm(arm, gain=gain) for arm, gain in {"baseline": 0, **gains}.items()]
        return Table(name, "arms", [], [], arms)

    def build_grid(self, levels, gain, name="components", design="grid"):
        """The last cell is the baseline."""
        cells = [dict(zip(levels, cell, strict=True)) for cell in product(*levels.values())]
        arms = [self.build_arm("baseline", cells[-1], gain(*cells[-1].values()))]
        for cell in cells[:-1]:
            label = " ".join(
                f"{k.split('.')[-1]}={v}" for k, v in cell.items() if v != cells[-1][k]
            )
            arms.append(self.build_arm(label.replace("False", "off"), cell, gain(*cell.values())))
        return Table(name, design, list(levels), [], arms, levels)

    def build_component_table(self):
        toggles = {"model.gga": [False, True], "model.amf": [False, True]}
        return self.build_grid(toggles, lambda gga, amf: 0.7 * gga + 0.4 * amf)

    def build_search(self, trials=12, pareto=False):
        lr = 10 ** self.rng.uniform(-4, -2, trials)
        states = np.resize(["complete", "complete", "pruned", "complete", "diverged"], trials)
        objective = 9 - (np.log10(lr) + 3) ** 2 + self.rng.normal(0, 0.2, trials)
        frame = pd.DataFrame(
            {
                "trial": range(trials),
                "state": states,
                "train.lr": lr,
                "model.gga": np.resize([True, False], trials),
                "model.n1": np.resize(np.array([3, None], dtype=object), trials),
                "objective": np.where(states == "complete", objective, np.nan),
                "epochs": 4,
                "error": np.where(states == "diverged", "The loss is not finite.", None),
            }
        )
        if pareto:
            frame["objective_2"] = frame["objective"] + self.rng.uniform(0, 2, trials)
        return Search(
            keys=["train.lr", "model.gga", "model.n1"],
            objectives=["SI-SNRi", "−CER"][: 1 + pareto],
            requested=trials,
            exhausted=False,
            seed=1000,
            early_stopping=True,
            overrides={"train.epochs": 4},
            constraints={},
            trials=frame,
            winner=int(frame["objective"].idxmax()),
            importances={"train.lr": 0.8, "model.gga": 0.15, "model.n1": 0.05},
        )

    def add_media(self, table, seconds=0.5):
        """Add audio samples, speaker embeddings and a sweep over α to `table`."""
        time = np.arange(int(16_000 * seconds)) / 16_000
        voice, other = (
            sum(np.sin(2 * np.pi * k * pitch * (time + time**2 / 9)) / k for k in range(1, 20))
            for pitch in (210, 130)
        )
        speakers = np.repeat(np.arange(len(self.names)), 4)
        centres = self.rng.normal(0, 3, (len(self.names), 8))
        vectors = list(centres[speakers] + self.rng.normal(0, 1, (len(speakers), 8)))
        tokens = pd.DataFrame({"speaker": np.array(self.names)[speakers], "vector": vectors})
        alpha = np.linspace(0, 1, 6)
        arms = []
        for n, arm in enumerate(table.arms):
            estimate = voice + 0.01 * (n + 1) * other
            clips = [
                AudioSample(rank, i, 0, self.names[i], 10.0, voice + other, voice, estimate)
                for i, rank in enumerate(["median", "best", "worst"])
            ]
            merit = 10 - n / 5 - 4 * (alpha - 0.4) ** 2
            sweep = pd.DataFrame({"fusion.alpha": alpha, "si_snri": merit, "objective": merit + 8})
            runs = [replace(run, post_hoc=sweep) for run in arm.runs]
            values = {**arm.values, "fusion.alpha": 0.4}
            arms.append(
                replace(arm, values=values, runs=runs, audio_samples=clips, embeddings=tokens)
            )
        return replace(table, arms=arms, rechosen=["fusion.alpha"])

    def build_results(self, *tables, **fields):
        splits = ("train", "validation", "test")
        data = Data(
            name="simulated",
            synthetic=False,
            split_by="speaker",
            test_speakers_seen=False,
            speakers_identified=True,
            fingerprints={split: f"{n}abc" * 16 for n, split in enumerate(splits)},
            clips=dict.fromkeys(splits, 100),
            speakers=dict.fromkeys(splits, len(self.names)),
            mixtures=dict.fromkeys(splits[1:], len(self.clips) // 2),
            mixing="Two talkers at -5 to 5 dB, without rooms or noise.",
        )
        results = StudyResults(
            name="study",
            recipe="gaanet",
            preset="small",
            finished=True,
            seeds=self.seeds,
            metrics=METRICS,
            reference="reverberant",
            monitors={"train": "loss"},
            data=data,
            search=None,
            retuned={},
            tables=list(tables),
            best_yaml="name: study\ntrain: {lr: 1e-3}\n",
            compute=Compute(12, 7200, 1800, 600, "2 CPU cores"),
            versions={"avsweep": "0.1.0"},
            commit="0123abc",
        )
        return replace(results, **fields)

    def build_hostile_results(self):
        """Return every kind of content, with names that each format could mistake for markup."""
        arms = [
            self.build_arm(
                name, {"model.n1": n, "model.kind": [HOSTILE[n - 1], None, [1, 2]][n % 3]}, -n / 4
            )
            for n, name in enumerate(["baseline", *HOSTILE])
        ]
        arms[1].runs[0] = Run(0, "failed", error=HOSTILE[1])
        table = Table(f"../{HOSTILE[2]} 消融", "arms", ["model.n1", "model.kind"], [], arms)
        search = self.build_search(pareto=True)
        return self.build_results(self.add_media(table), name=HOSTILE[1], search=search)


@pytest.fixture(scope="session")
def simulation():
    return Simulation


@pytest.fixture(scope="session")
def hostile_names():
    return HOSTILE


@pytest.fixture(scope="session")
def hostile_results():
    return Simulation(speakers=HOSTILE, damage=["blur", "$frozen$"]).build_hostile_results()
