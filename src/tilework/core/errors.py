"""The errors that Tilework raises on purpose."""

#: What Python and NumPy raise when a file's numbers contradict each other.
INCONSISTENCIES = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


class Error(Exception):
    """Base of every Tilework error."""


class ModelError(Error):
    """A model file is damaged, inconsistent or not a model at all."""


class UnsupportedError(Error):
    """A valid model or call needs something that Tilework does not have."""


class InputError(Error, ValueError):
    """An argument has the wrong name, shape, type or value."""


class DeviceError(Error):
    """A device is missing, or its driver failed."""


class CrowdedError(DeviceError):
    """A step reads more tensors than a launch binds, and they are too large to share a buffer."""


class OverloadedError(DeviceError):
    """Attention is too large with its appends, and a part of a step cannot write into a cache."""
