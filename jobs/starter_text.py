"""For `gigamil init`: commented YAML in which users' text stays text."""

import re
import sys
import textwrap

import yaml

from gigamil.data.errors import printable

WIDTH = 100
_PLAIN = re.compile(r"(?!(null|true|false|yes|no|on|off)\Z)[a-z_][\w./-]*", re.ASCII | re.I)


class Draft:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.doubts: list[str] = []
        self._indent = ""

    def section(self, name: str, active: bool = True) -> None:
        """Comments and settings that follow are indented under it, if it is `active`."""
        self.lines += ["", f"{name}:"] if active else ["", f"# {name}"]
        self._indent = "  " if active else ""

    def set(self, key: str, value: str | float | list[str], doubt: str | None = None) -> None:
        if doubt:
            self.confirm(key, doubt)
        self.lines.append(f"{self._indent}{key}: {as_yaml(value)}")

    def confirm(self, key: str, doubt: str) -> None:
        self.doubts.append(printable(f"{key}: {doubt}"))
        self.comment(f"CONFIRM: {doubt}")

    def comment(self, text: str) -> None:
        lead = f"{self._indent}# "
        lines = textwrap.wrap(printable(text), WIDTH - len(lead), break_on_hyphens=False)
        self.lines += [lead + line for line in lines]

    def hint(self, setting: str, why: str = "") -> None:
        """A line that works once its `#` is taken away."""
        self.lines.append(printable(f"{self._indent}# {setting}{f'  # {why}' if why else ''}"))


def as_yaml(value: str | float | list[str]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    if not isinstance(value, str) or _PLAIN.fullmatch(value):
        return str(value)
    as_typed = value.isprintable()  # Otherwise escaped, so that it outlasts being a comment.
    return yaml.dump(value, default_style='"', allow_unicode=as_typed, width=sys.maxsize).strip()
