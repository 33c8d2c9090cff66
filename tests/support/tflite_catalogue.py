"""All generated TFLite cases. Importing their modules registers them."""

from support import (  # noqa: F401
    tflite_cases_layers,
    tflite_cases_layout,
    tflite_cases_math,
    tflite_cases_recurrent,
    tflite_cases_sixteen,
    tflite_cases_stablehlo,
)
from support.tflite_cases import CASES

#: These have no one answer, so `test_random.py` holds them to their distributions.
RANDOM = {"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"}

__all__ = ["CASES", "RANDOM"]
