"""The two ways in which input can be bad, and the wording of their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MOST_PROBLEMS_SHOWN = 40


class InputError(Exception):
    """Stops a run. Each argument is one problem, naming the file, the place and the mend."""

    def __str__(self) -> str:
        if len(self.args) == 1:
            return self.args[0]
        lines = [f"- {problem}" for problem in self.args[:MOST_PROBLEMS_SHOWN]]
        if len(self.args) > len(lines):
            lines.append(f"- and {len(self.args) - len(lines)} more")
        return "\n".join([f"{len(self.args)} problems:", *lines])


class SlideError(Exception):
    """Leaves one slide out while the others go on."""


class Problems(list[str]):
    """Gathers problems, so that one pass reports them all."""

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.extend(error.args)

    def raise_any(self) -> None:
        if self:
            raise InputError(*dict.fromkeys(self))


@contextmanager
def as_slide_error(what: str) -> Iterator[None]:
    """Parsers raise all sorts on a damaged file; whichever it is, only that slide is lost."""
    try:
        yield
    except (SlideError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise SlideError(f"{what} ({cause}); copy or export the file again") from error


def some_of(names: Iterable[object], most: int = 5) -> str:
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def printable(text: str) -> str:
    """On one line, by any of Unicode's line breaks, and without control characters."""
    return "".join(each if each.isprintable() else " " for each in text)
