"""The performance page shows the recorded results, and nothing older."""

import json
import runpy
from pathlib import Path


def test_the_tables_and_the_chart_are_current():
    report = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "report.py"))
    results, page = json.loads(report["RESULTS"].read_text()), report["PAGE"]
    advice = "run benchmarks/report.py"
    for path in report["PAGES"]:
        assert report["page"](path.read_text(), results) == path.read_text(), advice
    assert report["chart"](results) == page.with_suffix(".svg").read_text(), advice
