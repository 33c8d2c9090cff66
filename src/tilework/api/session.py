"""ONNX Runtime's `InferenceSession`, over a `Model`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from tilework.api.binding import IOBinding, OrtValue, unwrapped
from tilework.api.custom import supplied_for
from tilework.api.making import load, opened
from tilework.api.nested import NestedSource
from tilework.api.signature import as_input
from tilework.api.tensors import Tensor
from tilework.backends.device import Device
from tilework.core.errors import InputError, ModelError
from tilework.core.spec import ANY_RANK
from tilework.core.types import plain_array, unnarrowed
from tilework.importers import ModelFile, Source
from tilework.importers.onnx.header import Header, ModelMetadata, NodeArg
from tilework.importers.view import View

Feed = Mapping[str, Any]
Names = Iterable[str] | None

_CPU = "CPUExecutionProvider"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_NESTED = ("seq(tensor", "optional")


@dataclass
class SessionOptions:
    """The options that programs read back, at ONNX Runtime's defaults."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    enable_profiling: bool = False
    optimized_model_filepath: str = ""


class InferenceSession:
    """Takes the place of ONNX Runtime's class. Its options and providers have no effect."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        device: Device | str | None = None,
        precision: str = "fp32",
        **ignored: Any,
    ) -> None:
        file = ModelFile.read(path_or_bytes)
        if not file.is_onnx:
            if not file.is_tflite:
                file.blueprint()  # Says what it is instead.
            raise ModelError(f"{file.name} is a TFLite model: use tw.Interpreter or tw.load")
        if file.path is None and (folder := _setting(sess_options, _DATA_FOLDER)):
            file = replace(file, path=Path(folder, "model.onnx").absolute())
        self._header = header = Header(file.data)
        self._options = SessionOptions() if sess_options is None else sess_options
        # Libraries read ONNX Runtime's `_model_path`, `_providers` and `_provider_options`.
        is_path = isinstance(path_or_bytes, str | PathLike)
        self._model_path = fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self.set_providers(providers, provider_options)
        self._takes = {x.name: x for x in (*header.inputs, *header.defaults)}
        self._gives = [x.name for x in header.outputs]
        self._required = {x.name for x in header.inputs if not x.type.startswith("optional")}
        self._scalars = header.scalars
        self._background = ThreadPoolExecutor(1)
        self._nested = None
        if any(x.type.startswith(_NESTED) for x in (*header.inputs, *header.outputs)):
            view = View(operators=supplied_for(file))
            self._nested = NestedSource(file, view, list(self._takes), self._gives)
            self.model = opened(self._nested, device, precision)
        else:
            #: For `tune`, `profile`, `stats` and the rest.
            self.model = load(file, device=device, precision=precision)

    def run(self, output_names: Names, input_feed: Feed, run_options: Any = None) -> list[Any]:
        """The named outputs, or all of them. A sequence is a list, and an empty optional `None`."""
        names, feed = self._wanted(output_names), self._admitted(input_feed)
        if self._nested is None:
            results = self.model.run(feed)
        else:
            flat = self._nested.flattened(feed)
            inputs = dict(zip(self._nested.input_names(len(flat)), flat, strict=True))
            results = self._nested.nested(list(self.model.run(inputs).values()))
        for name, keys in self._header.keys.items():
            rows = np.atleast_2d(results[name]).tolist()
            results[name] = [dict(sorted(zip(keys, row, strict=True))) for row in rows]
        return [results[name] for name in names]

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`. No error is empty text."""

        def work() -> None:
            try:
                results, failure = self.run(names, feed), ""
            except Exception as error:
                results, failure = [], str(error)
            callback(results, user_data, failure)

        names, feed = self._wanted(output_names), dict(self._admitted(input_feed))
        self._background.submit(work)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feed, run_options: Any = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values)))

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding.run(self.run)

    def get_inputs(self) -> list[NodeArg]:
        return deepcopy(self._header.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(map(self._completed, self._header.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return deepcopy(self._header.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._header.metadata)

    def get_session_options(self) -> Any:
        """What the session was given, or some defaults."""
        return self._options

    def get_providers(self) -> list[str]:
        """Those that were asked for, since programs check that. `model.device` is what runs."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return deepcopy(self._provider_options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        found, options = {}, iter(provider_options or ())
        try:
            for each in [providers] if isinstance(providers, str) else providers or ():
                name, own = (each, next(options, None)) if isinstance(each, str) else each
                found[name] = dict(own or {})
        except (TypeError, ValueError):
            raise InputError(
                f"expected a list of providers' names and a dict for each, not {providers!r} "
                f"and {provider_options!r}"
            ) from None
        self._provider_options = found | {_CPU: found.get(_CPU, {})}
        self._providers = list(self._provider_options)

    def enable_fallback(self) -> None:
        """Has no effect: Tilework never falls back."""

    def disable_fallback(self) -> None:
        """Has no effect."""

    def end_profiling(self) -> str:
        """No file's name, as when profiling is off. `model.profile` gives a profile."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def _wanted(self, names: Names) -> Sequence[str]:
        if names is None:
            return self._gives
        listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
        if listed is None or not all(name in self._gives for name in listed):
            raise InputError(f"expected a list of some of the outputs {self._gives}, not {names!r}")
        return listed or self._gives

    def _admitted(self, feed: Feed) -> Feed:
        is_usual = type(feed) is dict and feed.keys() == self._required and not self._nested
        if is_usual and {*map(type, feed.values())} == {np.ndarray}:
            for name in self._scalars:
                if name in feed and feed[name].ndim:
                    break
            else:
                return feed
        if not isinstance(feed, Mapping):
            raise InputError(f"expected a dict of inputs by name, not {type(feed).__name__}")
        if unknown := [name for name in feed if name not in self._takes]:
            raise InputError(f"expected the inputs {list(self._takes)}, but {unknown} are unknown")
        given = {name: x for name, x in feed.items() if x is not None}
        if missing := sorted(self._required - given.keys()):
            raise InputError(f"the required inputs {missing} are missing from {list(given)}")
        return {name: self._input(name, x) for name, x in given.items()}

    def _input(self, name: str, item: Any) -> Any:
        if "seq(" not in self._takes[name].type:
            return self._array(name, item)
        if not isinstance(item, list | tuple):
            raise InputError(f"input {name!r}: expected a list, not {type(item).__name__}")
        return [self._array(name, x) for x in item]

    def _array(self, name: str, item: Any) -> Any:
        dtype = self._header.dtypes.get(name)
        if isinstance(item, list | tuple):
            try:
                item = np.array(item, dtype)
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"input {name!r} is not an array of {dtype}: {error}") from None
        item = item.numpy() if isinstance(item, Tensor) else unwrapped(item)
        if name in self._scalars and isinstance(item, np.ndarray) and item.size == 1:
            item = item.reshape(())  # ONNX Runtime does not check a scalar's shape.
        if self._nested is None or dtype is None:
            return item
        # Such a model has no specs to check its inputs by.
        array = plain_array(as_input(item, dtype, name), f"input {name!r}")
        shape = self._takes[name].shape or array.shape
        pairs = zip(shape, array.shape, strict=False)
        fits = len(shape) == array.ndim and all(a == b for a, b in pairs if isinstance(a, int))
        if array.dtype != dtype or not fits:
            expected, given = f"{dtype} of shape {tuple(shape)}", f"of shape {array.shape}"
            raise InputError(f"input {name!r}: expected {expected}, not {array.dtype} {given}")
        return unnarrowed(array)

    def _completed(self, output: NodeArg) -> NodeArg:
        """With the sizes that loading has worked out."""
        shape = list(output.shape)
        if self._nested is None and output.name not in self._header.keys:
            found = self.model.outputs[output.name].shape
            if output.name in self._header.shapeless:
                shape = [] if found == ANY_RANK else list(found)
            elif len(found) == len(shape):
                shape = [x if isinstance(x, int) else y for x, y in zip(found, shape, strict=True)]
        return replace(output, shape=shape)


def _setting(options: Any, key: str) -> str | None:
    """What was given to `add_session_config_entry` of ONNX Runtime's options."""
    try:
        return options.get_session_config_entry(key)
    except (AttributeError, RuntimeError):
        return None
