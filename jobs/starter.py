"""`gigamil init`: a commented starting config, from a folder of files and their table."""

import math
import os
import shlex
from collections import Counter
from itertools import chain, count
from pathlib import Path

from gigamil.data.errors import InputError, SlideError, printable, some_of
from gigamil.data.grid import MAX_UPSAMPLING, TilingConfig
from gigamil.data.rows import PATIENT_COLUMNS, tcga_patient
from gigamil.data.settings import locate
from gigamil.jobs.starter_columns import Columns, Guess, guess_tasks, role_columns
from gigamil.jobs.starter_files import Match, find_matches, nameable_columns, sampled_resolutions
from gigamil.jobs.starter_text import Draft, as_yaml
from gigamil.jobs.terminal import plain_console

MOST_TASKS_LISTED = 10
ROLE_NOTES = {
    "split": "Rows marked test are a fixed test set. Without this, every patient is tested once.",
    "site": "For figures by site. With cv: {hold_out: site}, whole sites are held out.",
    "mpp": "Each slide's µm/px, in place of what its file records.",
}


def write_starter(folder: Path, table: Path, out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"{out}: it is there already, and is kept; name another with --out")
    match, *rivals = find_matches(locate(folder), locate(table))
    rows = {source: line for line, source in match.files.items()}.values()  # Repeats count once.
    columns = {
        name: [match.table.cell(line, name) for line in rows]
        for name in nameable_columns(match.table)
    }
    draft = Draft()
    draft.comment("Relative paths start at this file. Settle each line marked CONFIRM.")
    draft.set("output", _unused_output(table, out))
    draft.section("cohort")
    draft.set("table", _relative(table, out))
    draft.set(match.kind, _relative(folder, out))
    _describe_files(draft, match, rivals)
    used = {match.column, _describe_patients(draft, match, columns)}
    for role, note in ROLE_NOTES.items():
        if names := role_columns(columns, role):
            draft.comment(note)
            draft.set(role, names[0], _or_else(names))
            used.update(names)
    guesses = guess_tasks({name: cells for name, cells in columns.items() if name not in used})
    _describe_task(draft, guesses)
    _describe_tiles(draft, match)
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x", encoding="utf-8") as file:
        file.write("\n".join([*draft.lines, ""]))

    lines = [f"Wrote {out}, for {_coverage(match)}."]
    lines += [printable(f"Task: {_one_line(each)}: {each.counts}") for each in guesses[:1]]
    if draft.doubts:
        lines += ["Confirm in that file:", *(f"- {doubt}" for doubt in draft.doubts)]
    plain_console().print("\n".join([*lines, f"Next: gigamil check {shlex.quote(str(out))}"]))


def _unused_output(table: Path, config: Path) -> str:
    """Many tables are called cohort.csv, and a run replaces the results in its output."""
    first = f"runs/{table.stem if config.stem == 'config' else config.stem}"
    names = chain([first], (f"{first}-{number}" for number in count(2)))
    return next(name for name in names if not (config.parent / name).exists())


def _relative(path: Path, config: Path) -> str:
    relative = os.path.relpath(str(locate(path)), config.parent.resolve())
    return f"./{relative}" if relative.startswith("~") else relative


def _coverage(match: Match) -> str:
    files = "slides" if match.kind == "slides" else "feature files"
    return f"{len(match.files):,} of {len(match.table.rows):,} rows that name {files}"


def _or_else(names: list[str]) -> str | None:
    return f"Is it '{names[0]}', and not {some_of(names[1:])}?" if names[1:] else None


def _describe_files(draft: Draft, match: Match, rivals: list[Match]) -> None:
    if any(each.kind != match.kind for each in rivals):
        other = "features" if match.kind == "slides" else "slides"
        draft.confirm(match.kind, f"The table also names {other} in that folder. Are these meant?")
    if match.sheet:
        sheets = list(dict.fromkeys(each.sheet or "" for each in (match, *rivals)))
        draft.set("sheet", match.sheet, _or_else(sheets))
    # Row numbers can name files called 1, 2, 3 as well as the ids do.
    ties = [
        each.column
        for each in rivals
        if (each.table, each.kind, each.named) == (match.table, match.kind, match.named)
        and each.files != match.files
    ]
    if lost := [c.text for c in match.table.cells(match.column) if c.line not in match.files]:
        doubt = f"No file is found for {some_of(lost, 3)}. Add the files, or delete the rows."
        draft.confirm("slide", doubt)
    draft.set("slide", match.column, _or_else([match.column, *ties]))


def _describe_patients(draft: Draft, match: Match, columns: Columns) -> str | None:
    if name := match.table.find(*PATIENT_COLUMNS):
        draft.set("patient", name)
    elif names := role_columns(columns, "patient"):
        name = names[0]
        draft.set("patient", name, _or_else(names) or f"Does '{name}' tell the patients apart?")
    elif all(tcga_patient(cell.text) for cell in columns[match.column]):
        draft.comment("Patients come from the TCGA barcodes.")
    else:
        draft.confirm(
            "patient",
            "No column seems to name patients, so each slide counts as one. If a patient has "
            "several slides, name the column, or they could be on both sides of a split.",
        )
        draft.hint("patient: COLUMN")
    return name


def _describe_task(draft: Draft, guesses: list[Guess]) -> None:
    if not guesses:
        draft.hint("patients: clinical.csv", "a second table, with a row per patient")
        draft.section("task")
        draft.set("type", "classification")
        doubt = "No column looks like a label or a survival time. Name it, here or in a second "
        draft.set("label", "COLUMN", doubt + "table given as cohort.patients.")
        return
    chosen, *others = guesses
    draft.section("task")
    if others:
        choices = some_of(map(_in_words, others), 3)
        draft.confirm("task", f"Is it {_in_words(chosen)}? The table could also give {choices}.")
    elif not chosen.is_named:
        draft.confirm("task", f"Is it {_in_words(chosen)}? No other column could be an outcome.")
    draft.comment(chosen.counts)
    for key, value in chosen.settings.items():
        draft.set(key, value, chosen.doubts.get(key))
    if others:
        draft.section("In place of that section:", active=False)
    for guess in others[:MOST_TASKS_LISTED]:
        draft.hint(
            f"task: {_one_line(guess)}", " ".join([f"{guess.counts}.", *guess.doubts.values()])
        )


def _in_words(guess: Guess) -> str:
    settings = guess.settings
    if "label" in settings:
        return f"the classes in '{settings['label']}'"
    return f"survival by '{settings.get('event') or settings['censored']}'"


def _one_line(guess: Guess) -> str:
    return "{" + ", ".join(f"{k}: {as_yaml(value)}" for k, value in guess.settings.items()) + "}"


def _describe_tiles(draft: Draft, match: Match) -> None:
    if match.kind == "slides":
        _describe_resolution(draft, sampled_resolutions(match))
    else:
        draft.section("For files that give their tiles' places in pixels only:", active=False)
        draft.hint("tiling: {slide_mpp: 0.25}", "the slides' own µm/px")
    draft.section("Tiles are scored from the slides' outcomes, unless some have labels:", False)
    method = "" if match.kind == "slides" else ", method: probe"
    draft.hint(f"weak: {{annotations: annotations/, positive: [Tumor]{method}}}", "outlines")
    if match.kind == "slides":
        draft.hint("weak: {patches: patches/, mpp: 0.5, positive: [TUMOR]}", "a folder per class")


def _describe_resolution(draft: Draft, found: dict[str, float | SlideError | None]) -> None:
    usual, known = TilingConfig(), [mpp for mpp in found.values() if isinstance(mpp, float)]
    draft.section("tiling")
    if known:
        counts = Counter(f"{mpp:.3g}" for mpp in sorted(known))
        listed = ", ".join(f"{count} at {mpp}" for mpp, count in counts.items())
        draft.comment(f"Of {len(found)} slides sampled: {listed} µm/px.")
    if max(known, default=0) > usual.mpp * MAX_UPSAMPLING:
        doubt = f"Some slides are too coarse for the usual {usual.mpp} µm/px. This fits them all."
        draft.set("mpp", math.ceil(10 * round(max(known), 2)) / 10, doubt)
    else:
        draft.set("mpp", usual.mpp)
    draft.set("size", usual.size)
    if unknown := [name for name, mpp in found.items() if mpp is None]:
        doubt = f"No plausible resolution is recorded in {some_of(unknown, 3)}. Such slides are "
        draft.confirm("slide_mpp", doubt + "left out unless it is set here or in cohort.mpp.")
        draft.hint("slide_mpp: 0.25", "40× is about 0.25 µm/px, and 20× about 0.5")
    for name, error in found.items():
        if isinstance(error, SlideError):
            draft.confirm("slides", f"{name} will be left out: {error}.")
