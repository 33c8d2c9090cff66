"""docs/onnx.md says what the importer does. Run this file to write its table of operators anew."""

import re
from collections import defaultdict
from pathlib import Path

import onnxruntime
from onnx import defs
from onnxruntime.capi._pybind_state import get_all_opkernel_def

from tilework.importers.onnx.adopted import ADOPTED
from tilework.importers.onnx.functions import EXPANDED
from tilework.importers.onnx.registry import HANDLERS, MICROSOFT, ML, NEWEST_OPSET

PAGE = Path(__file__).resolve().parents[2] / "docs" / "onnx.md"
GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.S)


def table():
    families = defaultdict(list)
    for (domain, name), handlers in HANDLERS.items():
        module = handlers[0].build.__module__.rpartition(".")[2]
        families[f"`{domain or 'ai.onnx'}`", module.removesuffix("_microsoft")].append(name)
    families["`ai.onnx`", "~"] = EXPANDED
    families[f"`{MICROSOFT}`", "~"] = ADOPTED
    standard = {
        schema.name
        for schema in defs.get_all_schemas_with_history()
        if not schema.domain and schema.since_version <= NEWEST_OPSET
    }
    missing = standard - EXPANDED - {name for domain, name in HANDLERS if not domain}
    rows = (
        f"| {domain} | {family.replace('~', 'expanded')} | {', '.join(sorted(names))} |\n"
        for (domain, family), names in sorted(families.items())
    )
    header = "| Domain | Family | Operators |\n|---|---|---|\n"
    return f"{header}{''.join(rows)}\nNot supported in `ai.onnx`: {', '.join(sorted(missing))}.\n"


def test_the_table_of_operators_is_current():
    assert GENERATED.search(PAGE.read_text())[0] == table()


def test_what_only_onnx_runtime_runs_is_listed():
    ours = {*HANDLERS, *((MICROSOFT, name) for name in ADOPTED)}
    theirs = {(x.domain, x.op_name) for x in get_all_opkernel_def() if x.provider.startswith("CPU")}
    for domain in (ML, MICROSOFT):
        (names,) = re.findall(rf"^- In `{domain}`: (.*)\.$", PAGE.read_text(), re.M)
        listed = {(domain, name) for name in names.split(", ")}
        assert not listed & ours
        if f"ONNX Runtime {onnxruntime.__version__} also runs" in PAGE.read_text():
            assert listed == {key for key in theirs - ours if key[0] == domain}


if __name__ == "__main__":
    PAGE.write_text(GENERATED.sub(table(), PAGE.read_text()))
