"""The `compare` command."""

import tempfile
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from ...reports.comparison import Baseline, join_baselines
from ...reports.content.findings import format_findings
from ...reports.content.overview import format_notices
from ...reports.formatting import to_single_line
from ...reports.renderers.terminal import render_terminal_table
from ...reports.statistics.summary import summarize_table
from ...search_spaces.errors import BadInput
from ..storage.uris import open_file_system
from ..storage.work_directory import WorkDirectory
from ..tracking.client import MlflowConnection
from ..tracking.results import build_baseline_results


def compare_studies(
    work_directory: WorkDirectory, names: list[str], destination: str | None, tracking: str | None
) -> RenderableType:
    """Return one table of the baselines of the studies `names`, and write it to `destination`."""
    if len(names) < 2 or len(set(names)) < len(names):
        raise BadInput(
            f"expected the names of at least two different studies, got {', '.join(names)}"
        )
    results = join_baselines([_read_baseline(work_directory, name, tracking) for name in names])
    summary, notices = summarize_table(results.tables[0], results), format_notices(results)
    if destination:
        from ...reports.builder import write_comparison  # Matplotlib is slow to import

        with tempfile.TemporaryDirectory() as directory:
            write_comparison(summary, notices, Path(directory))
            files = open_file_system(destination)
            for path in Path(directory, "tables").iterdir():
                files.write(path.name, path.read_bytes())
    lines = [Text(to_single_line(line)) for line in (*notices, *format_findings(summary))]
    return Group(render_terminal_table(summary), *lines)


def _read_baseline(work_directory: WorkDirectory, name: str, tracking: str | None) -> Baseline:
    connection = MlflowConnection.from_study(work_directory, name, tracking)
    from ..tracking.reader import MlflowRunSource  # after the connection has set its environment

    source = MlflowRunSource(connection, name)
    manifest = source.manifest
    if manifest["state"] not in ("complete", "failed"):
        raise BadInput(f"{name} has not finished; run it to its end first")
    if "baseline" not in manifest:
        raise BadInput(
            f"{name} last ran with an avsweep that did not record its test clips; run it again "
            "with `--on-code-change reuse`, which trains nothing"
        )
    results = manifest["baseline"] and build_baseline_results(source)
    if not (results and any(run.state == "complete" for run in results.tables[0].arms[0].runs)):
        raise BadInput(f"{name} has no finished baseline")
    return Baseline(results, manifest["label"], *manifest["baseline"]["front_end"])
