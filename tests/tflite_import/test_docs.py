"""docs/tflite.md says what the importer does."""

from support.tflite_table import PAGE, refreshed


def test_the_table_of_operators_is_current():
    assert PAGE.read_text(encoding="utf-8") == refreshed(), "run tests/support/tflite_table.py"
