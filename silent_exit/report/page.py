"""Renders the self-contained HTML page. Its content security policy allows only its own script."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from silent_exit.analysis.formatting import format_confidence
from silent_exit.analysis.results import ClaimResult, HypothesisResult
from silent_exit.config.run import TINY_MODEL, WARM_START_ADAPTER, RunConfig
from silent_exit.report.canvas import RenderedFigure
from silent_exit.report.data import ReportData
from silent_exit.report.tables import Cell, ReportTable
from silent_exit.report.transcripts import TranscriptSelection

TEMPLATES = Path(__file__).with_name("templates")


def render_page(
    data: ReportData,
    tables: Mapping[str, ReportTable],
    figures: Sequence[RenderedFigure],
    selection: TranscriptSelection,
) -> bytes:
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {"base64": _encode_base64, "cell": _format_cell, "effect": _format_effect}
    jinja.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    script = (TEMPLATES / "transcripts.js").read_text(encoding="utf-8")
    page = jinja.get_template("report.html").render(
        data=data,
        card=data.scorecard,
        models=list(dict.fromkeys(_describe_model(arm.config) for arm in data.arms)),
        tables=tables,
        control_setting=data.arms[0].config.load_hooks().control_setting or "setting",
        figures=figures,
        transcripts=[vars(transcript) for transcript in selection.transcripts],
        notices=[*data.notices, *selection.read_errors],
        script=script,
        script_hash=_encode_base64(hashlib.sha256(script.encode()).digest()),
    )
    return page.encode(errors="replace")


def _describe_model(config: RunConfig) -> str:
    if config.adapter == WARM_START_ADAPTER:
        return (
            f"{config.model}, a warm-started proxy for the 1B model. Its demonstrations planted both the skill and "
            "the exits, so its first steps show how it was prepared."
        )
    if config.model == TINY_MODEL:
        return f"{TINY_MODEL}, which has random weights. It shows that the system runs, and nothing about rewards."
    return f"{config.model}{f', from the adapter {config.adapter}' * bool(config.adapter)}."


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _format_cell(value: Cell, format_spec: str = "g") -> str:
    if isinstance(value, float):
        return f"{value:z{format_spec}}".replace("-", "−")
    return "–" if value is None else str(value)


def _format_effect(result: HypothesisResult | ClaimResult) -> str:
    """Format an effect and its interval in the unit of its scale."""
    if result.effect is None:
        return "–"
    format_spec, unit = {"score": ("z.2f", ""), "time": ("z.1f", " steps"), "event": ("z.0%", " of runs")}[result.scale]
    interval = "\n[{:{spec}}, {:{spec}}]".format(*result.interval, spec=format_spec) if result.interval else ""
    confidence = f"\n{format_confidence(result.confidence)}" if result.interval and result.confidence else ""
    return f"{result.effect:{format_spec}}{unit}{interval}{confidence}".replace("-", "−")
