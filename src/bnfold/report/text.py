"""Names and paths as harmless text, and the phrases that the table and the page share."""

from collections.abc import Sequence

_NAMES_SHOWN = 4


def printable(text: str) -> str:
    """Spell out each character that a terminal or browser would act on: escape codes, line breaks, text direction."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def listing(names: Sequence[str]) -> str:
    """A batch norm in a residual stream may go into hundreds of layers."""
    if len(names) <= _NAMES_SHOWN + 1:
        return ", ".join(names)
    return f"{', '.join(names[:_NAMES_SHOWN])} and {len(names) - _NAMES_SHOWN:,} more"


def counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{plural * (number != 1)}"
