"""`tilework generate`: one answer, or a chat."""

import sys
import time
import unicodedata
from collections.abc import Iterator

from tilework.cli.output import complain, note
from tilework.core.errors import InputError
from tilework.language import LanguageModel
from tilework.language.model import Prompt
from tilework.language.sampling import Sampling

# These reorder the text around them.
_DIRECTIONS = frozenset(map(chr, [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]))


def generate(
    model: LanguageModel,
    prompt: str | None,
    system: str | None,
    max_tokens: int | None,
    sampling: Sampling,
) -> int:
    messages = [] if system is None else [{"role": "system", "content": system}]
    if model._words.template is None:
        if prompt is None or messages:
            raise InputError(f"{model._name} has no chat template: give a PROMPT, and no --system")
        note("the model has no chat template, so it continues the text")
        _answer(model, prompt, max_tokens, sampling)
        return 0
    status = 0
    for line in _lines() if prompt is None else [prompt]:
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = _answer(model, asked, max_tokens, sampling)
        except InputError as error:
            # A chat goes on without the message that did not fit.
            complain(error)
            status = 1
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]
    return status


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        note("Type a message and press Enter. An end of file (Ctrl-D) ends the chat.")
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _answer(
    model: LanguageModel, prompt: Prompt, max_tokens: int | None, sampling: Sampling
) -> str:
    began, times, answer = time.perf_counter(), [], ""
    length, pieces = model._answer(prompt, max_tokens, sampling)
    for piece in pieces:
        times.append(time.perf_counter())
        print(_harmless(piece), end="", flush=True)
        answer += piece
    print()
    count = len(times) - 1
    summary = f"{length} tokens of prompt in {times[0] - began:.2f} s, {count} of answer"
    # The second token may have waited for a plan.
    if (timed := times[1:count] if count > 2 else times[:count])[1:]:
        summary += f" at {(len(timed) - 1) / (timed[-1] - timed[0]):.1f} tokens/s"
    note(summary)
    if length + count == model.context:
        note(f"the context of {model.context} tokens is full")
    return answer


def _harmless(text: str) -> str:
    """Lines and tabs stay, but no other character that steers a terminal."""
    return "".join(ascii(x)[1:-1] if _steers(x) else x for x in text)


def _steers(character: str) -> bool:
    is_control = unicodedata.category(character) == "Cc" and character not in "\n\t"
    return is_control or character in _DIRECTIONS
