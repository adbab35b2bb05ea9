"""A user's Python modules as a value, which runs where their files cannot be seen."""

import ast
import builtins
import hashlib
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


class Source(NamedTuple):
    module: str
    is_package: bool
    text: bytes
    path: str
    """For tracebacks only."""


@dataclass(frozen=True)
class OwnCode(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports its modules below a package named by their hash.

    So what runs is what was hashed, and neither an edited version nor another module of the
    same name is ever taken for it.
    """

    sources: tuple[Source, ...]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr([each[:3] for each in self.sources]).encode()).hexdigest()[:16]

    def load(self, module: str) -> ModuleType:
        if self not in sys.meta_path:  # It stays, for imports inside functions.
            sys.meta_path.insert(0, self)
        return importlib.import_module(f"{self._package}.{module}")

    @property
    def _package(self) -> str:
        return f"_gigamil_own_{self.digest}"

    def _source(self, module: str) -> Source | None:
        return next((each for each in self.sources if each.module == module), None)

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, module = fullname.partition(".")
        if not package.startswith("_gigamil_own_") or package != self._package:
            return None
        source = self._source(module) if module else Source("", True, b"", "")
        if source is None:
            return None
        return ModuleSpec(fullname, self, loader_state=source, is_package=source.is_package)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        source = module.__spec__.loader_state
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(source.text, source.path, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self._source(top):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]


def gather(module: str, folder: Path) -> OwnCode | None:
    """The module, and what it imports from `folder` or, if it is installed, from its package."""
    top, root = module.partition(".")[0], folder.resolve()
    if installed := not _file_of(module, root):
        spec = None if top == "__main__" else importlib.util.find_spec(top)
        places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
        roots = [Path(place).parent for place in places if place]
        if not (roots := [each for each in roots if _file_of(module, each)]):
            return None
        root = roots[0]
    found: dict[str, Source] = {}

    def add(name: str) -> None:
        if not name or name in found:
            return
        # A parent may be a plain folder.
        path = _file_of(name, root)
        is_package = not path or path.name == "__init__.py"
        found[name] = Source(name, is_package, path.read_bytes() if path else b"", str(path))
        add(name.rpartition(".")[0])
        for imported in _imports(found[name]):
            theirs = imported.partition(".")[0]
            if (theirs == top or not installed) and _file_of(imported, root):
                add(imported)

    add(module)
    return OwnCode(tuple(sorted(found.values())))


def _file_of(module: str, root: Path) -> Path | None:
    if module.partition(".")[0] == "gigamil":  # A second copy would have classes of its own.
        return None
    stem = root.joinpath(*module.split("."))
    return next(filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py"))), None)


def _imports(source: Source) -> Iterator[str]:
    """Every name that might be an imported module."""
    package = source.module if source.is_package else source.module.rpartition(".")[0]
    for node in ast.walk(ast.parse(source.text, source.path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # Running it reports that, with the line.
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
