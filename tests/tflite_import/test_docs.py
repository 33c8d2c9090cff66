"""docs/tflite.md says what the importer does."""

from support.tflite_table import PAGE, refreshed

from tilework.graph.build import fourier
from tilework.graph.loops import MAX_TRIPS
from tilework.importers import limits as file_limits
from tilework.importers.tflite import geometry


def test_the_table_of_operators_is_current():
    assert PAGE.read_text(encoding="utf-8") == refreshed(), "run tests/support/tflite_table.py"


def test_the_limits_are_current():
    limits = [
        *(
            file_limits.MAX_ELEMENTS,
            file_limits.MAX_RANK,
            file_limits.MAX_LAYERS,
            file_limits.MAX_NESTING,
        ),
        *(MAX_TRIPS, fourier.MAX_LENGTH),
        *(fourier.MAX_FACTOR, geometry.MAX_LISTED, file_limits.MAX_GENERATED),
    ]
    section = PAGE.read_text(encoding="utf-8").partition("## Limits")[2].partition("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")][2:]
    assert [row.split("|")[2].strip() for row in rows[: len(limits)]] == [f"{n:,}" for n in limits]
