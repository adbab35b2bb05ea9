"""From the paths that a user names to slides or feature files, each with an id."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from gigamil.data.errors import InputError, Problems, some_of
from gigamil.data.files import FEATURE_SUFFIXES, SLIDE_SUFFIXES, bare_name, list_files
from gigamil.data.paths import AnyPath
from gigamil.data.slides.discovery import Source, name_sources

SUFFIXES = SLIDE_SUFFIXES + FEATURE_SUFFIXES


def is_feature_file(path: AnyPath) -> bool:
    return path.name.lower().endswith(FEATURE_SUFFIXES)


def find_inputs(paths: Iterable[AnyPath], skipped: Collection[AnyPath] = ()) -> dict[str, Source]:
    """In the order given. A search of a folder does not go down into the `skipped` ones."""
    problems = Problems()
    by_id: dict[str, dict[AnyPath, Source]] = defaultdict(dict)
    for path in paths:
        with problems.gathering():
            for slide, source in _in_folder(path, skipped) if path.is_dir() else _of_file(path):
                by_id[slide][source.path] = source
    problems += [
        f"{some_of(sources)} would share the id '{slide}'; rename or leave out all but one"
        for slide, sources in by_id.items()
        if len(sources) > 1
    ]
    problems.raise_any()
    if not by_id:
        raise InputError("no input: name at least one slide, feature file or folder")
    return {slide: source for slide, sources in by_id.items() for source in sources.values()}


def _in_folder(folder: AnyPath, skipped: Collection[AnyPath]) -> list[tuple[str, Source]]:
    if (index := folder.parent / f"{folder.name}.mrxs").is_file():
        return _of_file(index)
    below = tuple(f"{each}/" for each in skipped if not f"{folder}/".startswith(f"{each}/"))
    files = [f for f in list_files(folder, SUFFIXES, "input") if not str(f).startswith(below)]
    if not files:
        raise InputError(f"{folder} holds no slide or feature file ({', '.join(SUFFIXES)})")
    return _with_ids(files)


def _of_file(path: AnyPath) -> list[tuple[str, Source]]:
    if not path.exists():
        raise InputError(f"{path} does not exist; check the name")
    if not path.name.lower().endswith(SUFFIXES):
        raise InputError(
            f"{path} is not named like a slide or feature file ({', '.join(SUFFIXES)})"
        )
    if path.suffix.lower() != ".dcm":
        return _with_ids([path])
    beside = sorted((f for f in path.parent.iterdir() if f.suffix.lower() == ".dcm"), key=str)
    series = [(slide, source) for slide, source in _with_ids(beside) if path in source.files]
    return series or [(bare_name(path.name), Source(path, (path,)))]


def _with_ids(files: list[AnyPath]) -> list[tuple[str, Source]]:
    """A DICOM slide is called after its folder, or after its first file if it shares that."""
    named = name_sources(files)
    uses, last_names = Counter(path for path, _ in named), {s: path for path, s in named}
    return [
        (bare_name((path if uses[path] == 1 else source.path).name), source)
        for source, path in last_names.items()
        if path.suffix.lower() != ".dcm"  # An unreadable file beside a series.
    ]
