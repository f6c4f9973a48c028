"""Writes the report of a run or study: a self-contained HTML page, plus figures and tables as files."""

from silent_exit.analysis.results import Scorecard
from silent_exit.records.storage import Location, PathLike
from silent_exit.report.data import read_report_data
from silent_exit.report.figures import draw_figures
from silent_exit.report.page import render_page
from silent_exit.report.tables import build_tables
from silent_exit.report.transcripts import sample_transcripts

__all__ = ["PAGE_FILE", "SCORECARD_FILE", "write_report"]

PAGE_FILE = "report.html"
SCORECARD_FILE = "scorecard.json"


def write_report(path: PathLike) -> Scorecard | None:
    """Write report.html, figures/ and tables/ into `path`. For a study, write and return its scorecard too."""
    directory = Location.of(path)
    data = read_report_data(directory)
    if data.scorecard is not None:
        (directory / SCORECARD_FILE).write_bytes(data.scorecard.model_dump_json(indent=2).encode(), b"\n")
    hooks = {arm.config.env.name: arm.config.load_hooks() for arm in data.arms}.values()
    reference_tables = [hook.build_reference_table(data) for hook in hooks]
    tables = {table.name: table for table in [*build_tables(data), *reference_tables] if table and table.rows}
    for table in tables.values():
        (directory / "tables" / f"{table.name}.csv").write_bytes(table.to_csv())
    figures = list(draw_figures(data))
    for figure in figures:
        (directory / "figures" / f"{figure.name}.svg").write_bytes(figure.svg)
        (directory / "figures" / f"{figure.name}.png").write_bytes(figure.png)
    (directory / PAGE_FILE).write_bytes(render_page(data, tables, figures, sample_transcripts(data)))
    return data.scorecard
