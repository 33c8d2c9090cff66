"""A language model, from text to text."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.precision import check_precision
from tilework.core.threads import Jobs
from tilework.language.opening import begin_reading
from tilework.language.sampling import Sampling, check_count

if TYPE_CHECKING:
    from tilework.backends.device import Device
    from tilework.core.types import Array
    from tilework.language.tokenizer import Tokenizer
    from tilework.runtime.reports import MemoryUse, Stats

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class LanguageModel:
    """A GGUF file, or a folder from ONNX Runtime GenAI's model builder.

    `context` is in tokens, and is by default the model's own. Memory for it is taken as it fills.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        device: Device | str | None = None,
        precision: str = "fp32",
        context: int | None = None,
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"source must be a path, not {type(source).__name__}")
        check_precision(precision)
        check_count(context, "context", 1)
        jobs = Jobs()
        try:
            # Each job begins ahead of the imports that it does not need, and runs beside them.
            opening, reading = begin_reading(Path(source), precision, jobs)
            from tilework.runtime.devices import begin_selecting, warming_up

            selecting = begin_selecting(device, jobs)
            from tilework.language.decoder import Decoder

            jobs.begin(reading.attempt)
            with warming_up(device := selecting.result()):
                network = opening.result()
            self.context = int(context or network.context)
            if network.is_bounded and self.context > network.context:
                raise InputError(f"context must be at most {network.context} for this model")
            self.device, self.precision = device, precision
            self._name, self._decoder = str(source), Decoder(network, self.device, precision)
            self._decoder.preload()
            self._tokenizer = reading.result()
        finally:
            jobs.cancel()

    def encode(self, text: str) -> list[int]:
        """With no chat template, and with a first token only if the file asks for one."""
        if not isinstance(text, str):
            raise InputError(f"text must be a str, not {type(text).__name__}")
        return self._words.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are left out."""
        return "".join(self._words.pieces(self._checked(ids), starts_text=True))

    def logits(self, ids: Iterable[int]) -> Array:
        """Float32 `[len(ids), vocabulary]`, from an empty cache."""
        return self._decoder.logits(self._fitting(self._checked(ids)))

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_at_end: bool = True,
    ) -> Generator[str, None, None]:
        """Yields text as it is made, until an end token, `max_tokens` or the end of the context.

        `prompt` is text to continue, token ids, or messages with a "role" and a "content".
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        _, pieces = self._answer(prompt, max_tokens, sampling, stop_at_end)
        return (piece for piece in pieces if piece)

    def memory(self) -> MemoryUse:
        """Bytes on the device. `planned` includes the keys and values of the latest text."""
        return self._decoder.memory()

    def stats(self) -> Stats:
        """Totals since the model was loaded: `plans`, `compiles`, `launches` and `waits`."""
        return self._decoder.stats()

    def close(self) -> None:
        """Frees device memory. A later call plans again, and starts from an empty cache."""
        self._decoder.close()

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LanguageModel {self._name!r}, {self.context} tokens, on {self.device.id}>"

    @property
    def _words(self) -> Tokenizer:
        if self._tokenizer is None:
            raise UnsupportedError(f"{self._name} has no vocabulary, so it gives only logits")
        return self._tokenizer

    def _answer(
        self, prompt: Any, max_tokens: int | None, sampling: Sampling, stop_at_end: bool = True
    ) -> tuple[int, Iterator[str]]:
        """The prompt's length, and the text of each token and then one more. It may be empty."""
        check_count(max_tokens, "max_tokens", 0)
        words, is_chat = self._words, _is_chat(prompt)
        if is_chat:
            if words.template is None:
                raise InputError(f"{self._name} has no chat template: give it text to continue")
            prompt = words.encode(words.template.render(prompt), is_chat=True)
        ids = self._fitting(
            self._checked(self.encode(prompt) if isinstance(prompt, str) else prompt)
        )
        if not ids:
            raise InputError("the prompt is empty")
        room = self.context - len(ids)
        count = room if max_tokens is None else min(max_tokens, room)
        tokens = self._decoder.tokens(ids, count, sampling)
        if stop_at_end:
            tokens = takewhile(lambda token: token not in words.ends, tokens)
        return len(ids), words.pieces(tokens, starts_text=is_chat)

    def _checked(self, ids: Any) -> list[int]:
        is_list = isinstance(ids, Iterable) and getattr(ids, "ndim", 1) == 1
        if not is_list or isinstance(ids, str | bytes | Mapping):
            raise InputError(f"expected a list of token ids, not {type(ids).__name__}")
        ids, count = list(ids), self._decoder.network.vocabulary
        for token in ids:
            is_id = type(token) is int or (isinstance(token, Integral) and type(token) is not bool)
            if not (is_id and 0 <= token < count):
                raise InputError(f"a token id must be from 0 to {count - 1}, not {token!r}")
        return list(map(int, ids))

    def _fitting(self, ids: list[int]) -> list[int]:
        if len(ids) > self.context:
            raise InputError(f"{len(ids)} tokens are more than the context of {self.context}")
        return ids


def _is_chat(prompt: object) -> bool:
    has_items = isinstance(prompt, list | tuple) and len(prompt) > 0
    return has_items and all(isinstance(x, Mapping) for x in prompt)  # type: ignore[attr-defined]
