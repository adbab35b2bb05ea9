"""For `gigamil init`: what a table's columns seem to hold, by their names and their values."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gigamil.data.errors import InputError, some_of
from gigamil.data.tables import Cell, fold
from gigamil.data.values import (
    class_key,
    commonest_spellings,
    is_flag,
    is_missing,
    parse_event,
)

MOST_CLASSES = 20
# With fewer slides, some of the default folds would lack the class.
LEAST_SLIDES_A_CLASS = 4

Columns = Mapping[str, list[Cell]]


def _any_of(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ID = _any_of("id no nr num number code name barcode identifier submitter source tissue")
_ROLES = {
    "patient": _any_of("patient case subject donor participant pid"),
    "site": _any_of("site center centre hospital institution clinic lab tss"),
    "mpp": _any_of("mpp"),
}
_LABEL = _any_of("labels class target y diagnosis subtype oncotree outcome")
_POSITIVE = _any_of("1 + true yes pos positive tumor tumour cancer malignant metastasis mutated")
_TIME = _any_of("time futime days months years survival follow followup duration")
_NOT_FOLLOW_UP = _any_of("age birth smoked pack collection")
_EVENT = _any_of("event dead death died deceased recurrence relapse progression")
_STATUS = _EVENT | _any_of("status fustat vital alive")
_ENDPOINTS = _any_of("dss pfi pfs dfi dfs rfs efs free recurrence relapse progression")
_OVERALL = _any_of("os overall survival")


@dataclass(frozen=True)
class Guess:
    """A `task` section that the table could carry."""

    settings: dict[str, str | list[str]]
    counts: str
    is_named: bool
    """Whether the columns' names, and not just their values, speak for it."""
    doubts: dict[str, str] = field(default_factory=dict)
    """What to confirm, by setting."""


def role_columns(columns: Columns, role: str) -> list[str]:
    """Those that may hold the `patient`, `site`, `mpp` or `split`."""
    if role == "split":
        return [name for name, cells in columns.items() if _is_split(cells)]
    own = _ROLES[role]
    return [name for name in columns if _words(name) & own and _words(name) <= own | _ID]


def guess_tasks(columns: Columns) -> list[Guess]:
    """The likeliest first."""
    survival = list(_survival_tasks(columns))
    taken = {name for guess in survival if guess.is_named for name in _columns_of(guess)}
    names = sorted(columns, key=lambda name: "label" not in _words(name))
    classes = [_class_task(name, columns[name]) for name in names if name not in taken]
    return sorted([*filter(None, classes), *survival], key=lambda guess: not guess.is_named)


def _columns_of(guess: Guess) -> list[str]:
    values = [value for key, value in guess.settings.items() if key != "type"]
    return [name for value in values for name in ([value] if isinstance(value, str) else value)]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def _given(cells: list[Cell]) -> list[Cell]:
    return [cell for cell in cells if not is_missing(cell.text)]


def _is_split(cells: list[Cell]) -> bool:
    values = {fold(cell.text) for cell in _given(cells)}
    starts = {value[:4] for value in values}
    return len(values) <= 5 and "test" in starts and bool(starts & {"trai", "val", "vali"})


def _class_task(name: str, cells: list[Cell]) -> Guess | None:
    has_plus = any(cell.text == "+" for cell in cells)
    texts = [c.text for c in cells if not is_missing(c.text) or (has_plus and c.text == "-")]
    spellings, counts = commonest_spellings(texts), Counter(map(class_key, texts))
    words = _words(name)
    # A longer name, such as `age_at_diagnosis`, is of something else.
    is_named = "label" in words or (bool(words & _LABEL) and len(words) <= 2)
    kept = sorted(key for key, count in counts.items() if count >= LEAST_SLIDES_A_CLASS)
    if len(kept) < 2 and is_named:  # Too thin to train on, so any other task comes first.
        kept, is_named = sorted(counts), False
    covers_most = 2 * sum(counts[key] for key in kept) > len(texts)
    if not (2 <= len(kept) <= MOST_CLASSES and (is_named or covers_most)):
        return None
    settings: dict[str, str | list[str]] = {"type": "classification", "label": name}
    doubts = {}
    if rare := [spellings[key] for key in counts if key not in kept]:
        doubts["classes"] = f"These have too few slides, and are left out: {some_of(rare)}."
    elif unclear := [spellings[key] for key in kept if key in ("none", "-")]:
        doubts["classes"] = f"Is '{unclear[0]}' a class? If it marks a missing label, take it out."
    if doubts:
        settings["classes"] = [spellings[key] for key in kept]
    if len(kept) == 2:
        # Words such as `non` and `no` turn the sense round, so only the first word counts.
        evident = [key for key in kept if re.split(r"[\s_]", key)[0] in _POSITIVE]
        settings["positive"] = spellings[(evident or kept)[-1]]
        if len(evident) != 1:
            doubts["positive"] = "Which class is the positive one? This is the last by alphabet."
    listed = (f"{spellings[key]} {count:,}" for key, count in counts.most_common())
    return Guess(settings, some_of(listed, 8), is_named, doubts)


def _survival_tasks(columns: Columns) -> Iterator[Guess]:
    """Each status column with the time column of the same endpoint, overall survival first."""
    times = [name for name, cells in columns.items() if _is_time(name, cells)]
    for name in sorted(columns, key=lambda name: bool(_words(name) & _ENDPOINTS)):
        words, is_censoring = _words(name), "cens" in name.casefold()
        if not times or not (is_censoring or words & (_STATUS | _ENDPOINTS | _OVERALL)):
            continue
        cells = _given(columns[name])
        try:
            events = [parse_event(cell, one_means_censored=is_censoring) for cell in cells]
        except InputError:
            continue
        if not any(events):
            continue
        fitting = [t for t in times if _words(t) & _ENDPOINTS == words & _ENDPOINTS]
        key, doubts = "censored" if is_censoring else "event", {}
        time, rivals = _time_columns(words, fitting or times)
        if rivals or not fitting:
            others = f" It could also be {some_of(rivals)}." if rivals else ""
            doubts["time"] = f"Is this the time that goes with '{name}'?{others}"
        says_event = words & _EVENT and not words & {"free", "no"} and not is_censoring
        if is_flag(cells[0].text) and not says_event:
            other = "rename it, and write event" if is_censoring else "write censored"
            meaning = "censored" if is_censoring else "an event, such as death"
            doubts[key] = f"Does 1 in '{name}' mean {meaning}? If not, {other}: in place of {key}:."
        counts = f"{sum(events):,} slides with an event, {events.count(False):,} censored"
        # `msi_status` beside a time column is more likely a label.
        is_named = is_censoring or bool(words & (_EVENT | _ENDPOINTS | _OVERALL))
        is_named |= words <= _STATUS or not is_flag(cells[0].text)
        yield Guess({"type": "survival", "time": time, key: name}, counts, is_named, doubts)


def _time_columns(status: set[str], times: list[str]) -> tuple[str | list[str], list[str]]:
    """The likeliest, and those that are no less likely."""
    shared = {name: len(_words(name) & status - _EVENT) for name in times}
    best = [name for name in times if shared[name] == max(shared.values())]
    deaths = [name for name in best if "death" in _words(name)]
    visits = [name for name in best if "last" in _words(name)]
    # As in the GDC's tables, where each patient has one of the two.
    chosen = [deaths[0], visits[0]] if deaths and visits and deaths != visits else best[:1]
    return chosen if len(chosen) > 1 else chosen[0], [t for t in best if t not in chosen]


def _is_time(name: str, cells: list[Cell]) -> bool:
    words, given = _words(name), _given(cells)
    if words & _NOT_FOLLOW_UP or not words & (_TIME | _ENDPOINTS | _OVERALL):
        return False
    # A stray value is for `check` to name, and should not hide the column.
    numbers = [cell for cell in given if re.fullmatch(r"[-+\d\s.,'\u2019eE]+", cell.text)]
    return 2 * len(numbers) > len(given) and len({class_key(cell.text) for cell in numbers}) > 2
