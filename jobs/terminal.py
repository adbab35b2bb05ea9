"""Keeps the terminal for progress and results, and sends the libraries' chatter to a log."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

LINE_EVERY_SECONDS = 30


def plain_console(file: IO[str] | None = None) -> Console:
    """Users' text is never read as markup."""
    return Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_table(console: Console, title: str, rows: Sequence[Sequence[str]]) -> None:
    """The first row is the header. No cell is cut short to fit: names often differ at the end."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)
    console.print("\n".join([title, *lines, ""]))


@contextmanager
def chatter_to(log: Path) -> Iterator[Console]:
    """Redirects the file descriptors, since child processes and C++ write to them too."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        screen: IO[str] = sys.stdout
        with suppress(OSError, ValueError):  # A notebook's stream has no descriptor.
            descriptor = os.dup(sys.stdout.fileno())
            screen = stack.enter_context(os.fdopen(descriptor, "w", 1, errors="replace"))
        file = stack.enter_context(log.open("a", 1))
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            stack.callback(stream.flush)
            os.dup2(file.fileno(), descriptor)
        yield plain_console(screen)


class Meter:
    """Progress bars with rates, and the seconds that each stage took."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.seconds: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str, total: int, unit: str) -> Iterator[Callable[[float], None]]:
        """Yields a function that advances the bar. Without a terminal, prints lines instead."""
        start = printed = time.monotonic()
        done = 0.0
        bar = Progress(
            *(f"{name:<8}", BarColumn(), MofNCompleteColumn(), "{task.fields[rate]}"),
            TimeRemainingColumn(),
            console=self.console,
            transient=True,
            disable=not self.console.is_terminal or not total,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = bar.add_task(name, total=total, rate=unit)

        def rate() -> str:
            pace = done / max(time.monotonic() - start, 1e-9)
            return f"{unit}, {pace:,.1f}/s" if pace >= 1 else f"{unit}, {60 * pace:.1f}/min"

        def advance(amount: float) -> None:
            nonlocal done, printed
            done += amount
            bar.update(task, completed=done, rate=rate())
            if bar.disable and time.monotonic() - printed > LINE_EVERY_SECONDS:
                printed = time.monotonic()
                self.console.print(f"{name:<8} {round(done, 1):,.10g} of {total:,} {rate()}")

        with ExitStack() as stack:
            if not bar.disable:
                stack.enter_context(bar)
            yield advance
        if total:
            seconds = time.monotonic() - start
            self.seconds[name] = self.seconds.get(name, 0) + seconds
            self.console.print(f"{name:<8} {total:,} {rate()}, in {seconds:,.1f} s")
