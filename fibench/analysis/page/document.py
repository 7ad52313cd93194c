"""Puts the page's markup, style, scripts and data into one file."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path
from string import Template

import orjson
from plotly.offline import get_plotlyjs

from fibench.analysis.leaderboard import Report
from fibench.analysis.page.content import content
from fibench.analysis.sources import TraceSource


def write_page(report: Report, source: TraceSource, path: Path) -> None:
    assets = files("fibench.analysis.page")
    markup, style, script = (
        assets.joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    plotly = get_plotlyjs()
    page = Template(markup).substitute(
        # Only these two scripts may run and nothing may be fetched, whatever the data holds.
        scripts=" ".join(f"'sha256-{_fingerprint(code)}'" for code in (plotly, script)),
        style=style,
        plotly=plotly,
        script=script,
        # With no "<" in it, the data cannot end its element.
        data=orjson.dumps(content(report, source)).decode().replace("<", r"\u003c"),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(page.encode())


def _fingerprint(code: str) -> str:
    return base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
