"""A model's chat template. It comes from a stranger's file, so it runs in Jinja's sandbox."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from tilework.core.errors import InputError, ModelError

Message = Mapping[str, Any]

# A template may take so many trips and calls, and more for each message.
_STEPS, _STEPS_FOR_EACH = 200_000, 2_000
_LARGEST_PRODUCT = 1 << 20
_MARKERS = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")


class ChatTemplate(NamedTuple):
    source: str
    #: Such as `bos_token`.
    variables: dict[str, str]

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation as text, up to where the model's answer starts."""
        for message in messages:
            if not all(isinstance(message.get(key), str) for key in ("role", "content")):
                raise InputError(f"a message must have a role and a content of text: {message!r}")
        sandbox = _Sandbox(_STEPS + _STEPS_FOR_EACH * len(messages))
        # Transformers marks the model's own text with a tag, which matters only for training.
        source = _MARKERS.sub(lambda x: f"{{%{x[1]} {x[2] or ''}with {x[3]}%}}", self.source)
        try:
            tree = sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=1)
            template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
            given = {"messages": list(map(dict, messages)), "add_generation_prompt": True}
            return template.render(self.variables | given, tools=None, documents=None)
        except InputError:
            raise
        except Exception as error:
            raise ModelError(f"the chat template fails: {error or type(error).__name__}") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    """With the settings and functions that Transformers gives, and a bound on the work."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self, steps: int) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=["jinja2.ext.loopcontrols"],
        )
        self._steps = steps
        self.filters |= {"counted": self._counted, "tojson": _as_json}
        self.globals |= {"raise_exception": _refuse, "strftime_now": lambda x: time.strftime(x)}

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        self._spend()
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(x) if isinstance(x, Sequence) else abs(x) for x in (left, right))
        if a * b > _LARGEST_PRODUCT or (operator == "**" and b > 64):
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it may not use the attribute {attribute!r}")

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._spend()
            yield item

    def _spend(self) -> None:
        self._steps -= 1
        if self._steps < 0:
            raise SecurityError("it takes too many steps")


def _as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")
