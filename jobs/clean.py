"""`gigamil clean`: each run tells the store what it refers to, and the rest can go."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from gigamil.data.errors import InputError, some_of
from gigamil.data.identity import MEMORY_NAME
from gigamil.data.paths import AnyPath, concurrently, file_sizes, remove_file, remove_tree
from gigamil.data.settings import locate
from gigamil.data.store import FORMAT_VERSIONS, RECORD_NAME, Entry, digest, write_json

RUNS, SCRATCH = "runs", "scratch"


class References:
    """Until `settle`, the run counts as unfinished, and nothing in the store is removed."""

    def __init__(self, root: AnyPath, output: AnyPath) -> None:
        # Null for a store that is the output: the two may be moved together.
        self._output = None if root == output else str(output)
        self._path = root / RUNS / f"{digest(self._output)}.json"
        self._earlier = (
            json.loads(self._path.read_bytes())["entries"] if self._path.exists() else []
        )
        self._write(self._earlier, finished=False)

    def settle(self, entries: Iterable[Entry], replaces_earlier: bool) -> None:
        names = {f"{entry.folder.parent.name}/{entry.key}" for entry in entries}
        self._write(sorted(names.union([] if replaces_earlier else self._earlier)), finished=True)

    def _write(self, entries: list[str], finished: bool) -> None:
        write_json(self._path, {"output": self._output, "finished": finished, "entries": entries})


def clean(store: str, remove: bool) -> None:
    try:
        root = locate(store)
    except ValueError as error:
        raise InputError(f"the store {error}") from None
    if not (root / MEMORY_NAME).exists():
        raise InputError(f"{root} is not a store: it has no {MEMORY_NAME}")
    kept, unused = _referred_to(root), Counter[str]()
    for kind in (*FORMAT_VERSIONS, SCRATCH):
        for name, size in file_sizes(root / kind).items():
            key = name.partition("/")[0]
            # Users' own files may lie in a folder of the same name; ours are under a key.
            if _is_key(key) and "/" in name and f"{kind}/{key}" not in kept:
                unused[f"{kind}/{key}"] += size
    for kind in dict.fromkeys(name.partition("/")[0] for name in unused):
        sizes = [size for name, size in unused.items() if name.startswith(f"{kind}/")]
        print(f"{kind:<11}{len(sizes):>8,} results {sum(sizes) / 1e9:>10,.3f} GB")
    if not unused:
        print("Every result is in use.")
    elif remove:
        concurrently(_remove, [root / name for name in unused], root)
        print("Removed.")
    else:
        print("No run refers to these. Add --remove to delete them.")


def _is_key(name: str) -> bool:
    return len(name) == len(digest("")) and set(name) <= set("0123456789abcdef")


def _referred_to(root: AnyPath) -> set[str]:
    names = [name for name in file_sizes(root / RUNS) if _is_key(name.removesuffix(".json"))]
    runs = [json.loads((root / RUNS / name).read_bytes()) for name in names]
    runs = [run for run in runs if not run["output"] or _is_there(locate(run["output"]))]
    if unfinished := [run["output"] or root for run in runs if not run["finished"]]:
        raise InputError(
            f"the run in {some_of(unfinished)} is going on or was interrupted, so what it needs "
            "is not known; finish it, or delete its output"
        )
    return {name for run in runs for name in run["entries"]}


def _is_there(output: AnyPath) -> bool:
    """Without its parent, it may be on a disk that this machine lacks, and is not taken as gone."""
    return output.exists() or (isinstance(output, Path) and not output.parent.exists())


def _remove(folder: AnyPath) -> None:
    remove_file(folder / RECORD_NAME)  # First, so that half a result never counts as whole.
    remove_tree(folder)
