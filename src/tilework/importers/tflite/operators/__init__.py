"""One small function for each TFLite operator, grouped by family. Importing registers them."""

from tilework.importers.tflite.operators import (  # noqa: F401
    arithmetic,
    conversion,
    linear,
    movement,
    normalization,
    pooling,
    reduction,
)
