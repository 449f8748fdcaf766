"""Markdown tables of results files. Run as a module, it rewrites the current folder's docs and their chart."""

import importlib
import json
import re
import sys
from pathlib import Path

from convweld.bench import chart, headline, results
from convweld.bench.errors import SetupError, summary

_SUITES = (
    "models",
    "softmax",
    "cross_entropy",
    "group_norm",
    "convolution",
    "depthwise",
    "depthwise_3d",
    "depthwise_sweep",
    "profile",
    "jobs",
    "convergence",
    "coverage",
)
_BLOCK = re.compile(r"^<!-- table: (?P<name>[\w.-]+) -->\n(?:(?!<!-- /?table).*\n)*(?P<end><!-- /table -->)?", re.M)


def table(path: Path) -> str:
    try:
        report = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {summary(error)}") from error
    if not isinstance(report, dict) or report.get("format") != results.FORMAT or report.get("suite") not in _SUITES:
        raise SetupError(f"{path} is not a results file of this version of `convweld bench`")
    try:
        return importlib.import_module(f"convweld.bench.{report['suite']}").table(report)
    except (KeyError, TypeError) as error:
        raise SetupError(f"{path} is incomplete: {summary(error)}") from error


def stale_pages(root: Path) -> dict[Path, str]:
    """The pages whose tables differ from the files in benchmarks/, each with the text that it should have."""
    stale = {}
    for page in [root / "README.md", *sorted(root.glob("docs/**/*.md"))]:
        text = page.read_text(encoding="utf-8")
        if (current := _refresh(text, page, root / "benchmarks")) != text:
            stale[page] = current
    return stale


def _refresh(text: str, page: Path, folder: Path) -> str:
    def block(match: re.Match[str]) -> str:
        name = match["name"]
        if not match["end"]:
            raise SetupError(f"{page}: the table {name} has no <!-- /table --> line")
        body = headline.text(folder) if name == "headline" else table(folder / f"{name}.json")
        return f"<!-- table: {name} -->\n{body.strip()}\n{match['end']}"

    return _BLOCK.sub(block, text)


def rewrite(root: Path) -> None:
    for page, text in stale_pages(root).items():
        page.write_text(text, encoding="utf-8")
        print(f"Rewrote {page}")
    if chart.is_stale(root):
        chart.draw(root)
        print(f"Redrew {root / chart.PICTURE}")


if __name__ == "__main__":
    try:
        rewrite(Path())
    except SetupError as error:
        sys.exit(f"error: {error}")
