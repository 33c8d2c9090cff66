"""All generated TFLite cases. Importing their modules registers them."""

from support import (  # noqa: F401
    tflite_cases_layers,
    tflite_cases_layout,
    tflite_cases_math,
    tflite_cases_recurrent,
)
from support.tflite_cases import CASES

__all__ = ["CASES"]
