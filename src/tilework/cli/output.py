"""Results to standard output, and everything else to standard error."""

import sys
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """One line in which a name from a model or a disk cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def show(text: object = "") -> None:
    print(printable(text))


def note(text: object) -> None:
    print(printable(text), file=sys.stderr)


def complain(cause: object) -> None:
    if isinstance(cause, OSError) and cause.filename:
        cause = f"{cause.filename}: {cause.strerror}"
    note(f"error: {str(cause) or type(cause).__name__}")


def show_fields(fields: dict[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        show(f"{name:{width}}  {value}")


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" is that of a column of numbers."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in header:
        justify = "right" if heading.startswith(">") else "left"
        table.add_column(heading.lstrip(">"), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # In a pipe, a row stays on one line however long it is.
    console = Console(width=None if sys.stdout.isatty() else 1 << 16)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def scaled(value: float, unit: str) -> str:
    """1,500,000 and "B" give "1.5 MB"."""
    for prefix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.4g} T{unit}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"
