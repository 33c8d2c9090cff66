"""One small function for each TFLite operator, grouped by family. Importing registers them."""

from tilework.importers.tflite.operators import (  # noqa: F401
    activations,
    arithmetic,
    control,
    conversion,
    detection,
    functions,
    generators,
    indexing,
    linear,
    logic,
    movement,
    normalization,
    pooling,
    recurrent,
    reduction,
    resizing,
    signal,
    slicing,
)
