"""The public functions, `Tensor` and `Model`. `tilework.__all__` says which names are public."""

# ruff: noqa: F401
from tilework.api import creation
from tilework.api.creation import devices, tensor
from tilework.api.model import Model, compile, infer, load
from tilework.api.tensors import Tensor
from tilework.backends.device import Device
from tilework.core.errors import DeviceError, Error, InputError, ModelError, UnsupportedError
from tilework.core.spec import Quant, Spec
