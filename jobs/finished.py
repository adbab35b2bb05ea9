"""A mark that `output` is up to date, so that a run with nothing to do need not write it again."""

import json
from collections.abc import Sequence
from typing import Any

from gigamil.data.paths import AnyPath, file_sizes, stamp
from gigamil.data.store import digest, write_bytes
from gigamil.jobs.plan import Plan
from gigamil.jobs.report.writing import figure_files
from gigamil.jobs.results import versions
from gigamil.jobs.tracking_store import DATABASE_NAME

MARK_NAME = ".finished"


class Finished:
    def __init__(self, plan: Plan, key: object, files: Sequence[AnyPath]) -> None:
        """`key` stands for the config and the folds, and `files` are the results."""
        self._output, self._files = plan.config.output, files
        patients = {slide: (case.patient_id, case.site) for slide, case in plan.cases.items()}
        outlines = plan.weak and sorted(plan.weak.hashes.values())
        self._inputs = [key, patients, outlines, plan.left_out, versions()]
        # A server may have lost its runs; a file under `output` is known to have them.
        self._can_tell = not plan.config.tracking.uri

    def summary(self) -> dict[str, Any] | None:
        """The stored one, if nothing has changed since it was written."""
        try:
            if self._can_tell and (self._output / MARK_NAME).read_text() == self._mark():
                (self._output / DATABASE_NAME).stat()
                return json.loads((self._output / "results" / "summary.json").read_bytes())
        except FileNotFoundError:
            pass
        return None

    def note(self) -> None:
        if self._can_tell:
            write_bytes(self._output / MARK_NAME, self._mark().encode())

    def _mark(self) -> str:
        files = [*self._files, *figure_files(self._output / "results")]
        return digest([self._inputs, list(map(stamp, files)), file_sizes(self._output / "models")])
