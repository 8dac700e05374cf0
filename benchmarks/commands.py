"""Times each command and the Python API from a new process, on a small input and a large one.

The models for `separate` have random weights, which cost as much as trained ones.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import soundfile
from command import AVSWEEP, time_command
from recordings import write_model, write_recording

from avsweep.trainables.media.decoding import AUDIO_SUFFIXES

STUDY = """
recipe: gaanet
preset: tiny
data: {split_by: utterance}
search: {trials: 2, space: {train.lr: {low: 1e-4, high: 1e-2, log: true}}}
seeds: 2
"""
LARGE = "name=large", "search.trials=100", "ablations.depth.vary.model.depth=[2, 3, 4]", "seeds=5"
PAIRS = 200


def print_timing(title: str, *arguments: object, program: Path | str = AVSWEEP) -> None:
    print(f"{time_command(*arguments, program=program):7.1f} s  {title}", flush=True)


def show_python(statement: str) -> None:
    code = f"import numpy as np, avsweep.orchestrator as api; api.{statement}"
    print_timing(statement, "-c", code, program=sys.executable)


def show_ui() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    started, ui = time.perf_counter(), [AVSWEEP, "ui", f"--port={port}"]
    with subprocess.Popen(ui, stdout=subprocess.DEVNULL, start_new_session=True) as server:
        while server.poll() is None:
            with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port)) as client:
                client.request("GET", "/health")
                client.getresponse()
                print(f"{time.perf_counter() - started:7.1f} s  ui, until it answers", flush=True)
                os.killpg(server.pid, signal.SIGINT)
                return
            time.sleep(0.1)


def time_planning(corpus: Path) -> None:
    data = f"data.path={corpus}", "data.split_by=utterance", "preset=paper"
    print_timing("--help", "--help")
    print_timing("init", "init", "new.yaml")
    for study, settings in (("demo", ()), ("gaanet-paper", data), ("cfavss-paper", data)):
        print_timing(f"plan {study}", "plan", study, *settings)
        print_timing(f"plan {study}, again", "plan", study, *settings)
    print_timing("plan demo --estimate", "plan", "demo", "--estimate")


def time_running(corpus: Path) -> None:
    Path("study.yaml").write_text(STUDY)
    for name, settings in (("study", ()), ("large", LARGE)):
        run = "run", "study.yaml", f"data.path={corpus}", *settings
        print_timing(f"run {name}", *run)
        print_timing(f"run {name}, again", *run)
        for command in ("status", "logs", "report", "clean"):
            print_timing(f"{command} {name}", command, name)
        print_timing(f"export {name}", "export", name, f"--out={name}.pt")
        print_timing(f"export {name} --register", "export", name, f"--register={name}")
        show_python(f"load_tables({name!r})")
        show_python(f"load_model({name!r}).separate(np.ones(16000), np.ones((25, 96, 96), 'u1'))")
        show_ui()
    print_timing("compare study large", "compare", "study", "large")
    study = "study.yaml", f"data.path={corpus}"
    print_timing("debug, tiny", "debug", *study)
    print_timing("debug, small", "debug", *study, "preset=small")
    for count in (4, PAIRS):
        options = f"data.test_mixtures={count}", f"--out=mixtures-{count}"
        print_timing(f"export-mixtures, {count}", "export-mixtures", *study, *options)


def time_scoring(corpus: Path) -> None:
    rng = np.random.default_rng(0)
    clips = sorted(path for path in corpus.glob("*/*") if path.suffix in AUDIO_SUFFIXES)
    Path("clean").mkdir()
    Path("noisy").mkdir()
    for number in range(PAIRS):
        speech, rate = soundfile.read(clips[number % len(clips)])
        soundfile.write(f"clean/{number}.wav", speech, rate)
        soundfile.write(f"noisy/{number}.wav", speech + rng.normal(0, 0.01, speech.shape), rate)
    print_timing(
        "score, one pair", "score", "--reference", "clean/0.wav", "--estimate", "noisy/0.wav"
    )
    print_timing(f"score, {PAIRS} pairs", "score", "--reference", "clean", "--estimate", "noisy")


def time_separating(corpus: Path) -> None:
    for preset, lengths in (("small", (3, 300)), ("paper", (3, 20))):
        write_model(Path(f"{preset}.pt"), preset)
        for seconds in lengths:
            write_recording(Path(), seconds, None)
            files = f"{preset}.pt", f"{seconds}.wav", f"{seconds}.mp4"
            print_timing(f"separate {seconds} s with GAANet {preset}", "separate", *files)


PARTS = {
    part.__name__: part for part in (time_planning, time_running, time_scoring, time_separating)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory of speakers")
    parser.add_argument("--videos", type=Path, help="a directory to time `prepare` on")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    corpus, videos = options.corpus.resolve(), options.videos and options.videos.resolve()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for part in options.parts:
            PARTS[part](corpus)
        if videos:
            print_timing("prepare", "prepare", videos, "prepared")
            print_timing("prepare, again", "prepare", videos, "prepared")


if __name__ == "__main__":
    main()
