"""The page, as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

import bnfold
from bnfold.measure.results import Timing, Trial
from bnfold.report import Merged, Report
from bnfold.statistics.health import Finding
from tests.small_models import residual_net

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")

# Holds the report as a notebook does. The page itself runs no script, so this one looks in from outside.
NOTEBOOK = """<!doctype html><meta charset="utf-8"><div style="width: {width}px">{frame}</div><output></output>
<script>
onload = async () => {{
  const view = frames[0], page = view.document, all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect(), texts = selector => all(selector).map(e => e.textContent);
  document.querySelector("output").textContent = JSON.stringify(await (async () => {{ {script} }})());
}};
</script>"""


@pytest.fixture
def browse(tmp_path):
    def browse(report, script, width=1000):
        notebook = tmp_path / "notebook.html"
        notebook.write_text(NOTEBOOK.format(width=width, frame=report._repr_html_(), script=script), encoding="utf-8")
        flags = [
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            f"--user-data-dir={tmp_path / 'profile'}",
            "--virtual-time-budget=5000",
            *["--no-sandbox"] * (os.geteuid() == 0),
        ]
        run = subprocess.run([CHROMIUM, *flags, "--dump-dom", notebook.as_uri()], capture_output=True, timeout=180)
        found = re.search(r"<output>(.+)</output>", run.stdout.decode())
        assert found, run.stderr.decode()
        return json.loads(html.unescape(found[1]))

    return browse


def full_report(text):
    """Every part of the page is filled, and `text` is in each place that shows what a user named."""
    report = bnfold.fold(residual_net(prefix=text))[1]
    comparisons = tuple(replace(comparison, name=text) for comparison in report.verification.comparisons)
    return replace(
        report,
        verification=replace(report.verification, explanation=text, comparisons=comparisons),
        absorbed=report.removed,
        merged=(Merged(text, (text,)),),
        timing=Timing(0.002, 0.001, 2.0, (1.9, 2.1), 30),
        trials=(Trial(text, None, text),),
        findings=(Finding(text, "invalid", text, True),),
        notes=(text,),
    )


def test_the_verdict_comes_first_and_the_graph_shows_each_fate(browse):
    report = full_report("")
    seen = browse(
        report,
        """return {first: page.body.innerText.split("\\n")[0], sections: all("section").map(e => e.id),
        removed: all("li.removed").map(e => [...e.children].map(cell => cell.textContent)),
        kept: texts("li.kept > :last-child"), changed: texts("li.changed code"),
        colours: new Set(all("li b").map(e => view.getComputedStyle(e).color)).size}""",
    )
    assert seen == {
        "first": "Removed 1 of 2 batch norms. Merged 2 parallel branches into 1 layer.",
        "sections": ["graph", "kept", "verification", "timing", "health", "spread"],
        "removed": [["bn0", "BatchNormalization", "removed into conv0"]],
        "kept": [f"kept: {report.kept[0].reason}"],
        "changed": ["conv0"],
        "colours": 3,
    }


def test_names_stay_text_and_nothing_is_fetched(browse):
    hostile = "\"'></title></iframe><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}&amp;\x1b[2J\u202e"
    script = """return {elements: all("*").map(e => e.tagName + e.getAttributeNames()),
        name: texts("li.changed code")[0], fetched: view.performance.getEntriesByType("resource").length,
        links: all("[src], a[href]").map(e => e.getAttribute("href")[0])}"""
    seen, harmless = browse(full_report(hostile), script), browse(full_report("plain"), script)
    assert seen["elements"] == harmless["elements"]
    assert seen["name"] == hostile[:-5] + r"\x1b[2J\u202econv0"
    assert seen["fetched"] == 0 and set(seen["links"]) == {"#"}


@pytest.fixture(scope="module")
def large_report():
    return bnfold.fold(residual_net(250, prefix="/model/backbone/a_long_name_from_an_exporter/" * 2))[1]


@pytest.mark.parametrize("width", [1200, 400])
def test_500_batch_norms_stay_readable(browse, large_report, width):
    seen = browse(
        large_report,
        """const rows = all(".graph li"), dots = all(".graph circle"), middle = e => box(e).top + box(e).height / 2;
        const seen = {cells: all("nav a").length, marked: all("li.removed, li.kept").length,
          misaligned: rows.filter((row, n) => Math.abs(middle(row) - middle(dots[n])) > 1).length,
          spilling: rows.filter(row => row.scrollHeight > row.clientHeight).length,
          sideways: page.documentElement.scrollWidth > view.innerWidth, screens: page.body.scrollHeight / 640};
        all("nav a").at(-1).click();
        await new Promise(done => setTimeout(done, 200));
        const target = page.querySelector(":target");
        return {...seen, target: target.firstChild.textContent, shown: middle(target) > 0 && middle(target) < 640}""",
        width,
    )
    assert seen.pop("screens") < 7 and seen.pop("target").endswith("stuck249")
    assert seen == {"cells": 500, "marked": 500, "misaligned": 0, "spilling": 0, "sideways": False, "shown": True}


def test_a_plan_and_an_empty_report_claim_no_proof(browse):
    script = 'return [texts("h1")[0], all("#verification").length]'
    assert browse(bnfold.inspect(residual_net()), script) == ["Would remove 1 of 2 batch norms.", 0]
    assert browse(Report("onnx"), script) == ["The model has no batch norms.", 0]
