"""The CPU time and size of reports on made-up results.

PYTHONPATH=tests python -m benchmarks.report FOLDER [CASE ...]
"""

import sys
import time
from pathlib import Path

from gigamil.jobs.mistakes import worst_mistakes
from gigamil.jobs.report.variants import explained_models
from gigamil.jobs.report.writing import write_report
from gigamil.jobs.results import by_model
from support.made_up import made_up_folds, summary_of

TWO = ("normal", "tumor")
TEN = {
    "models": [{"name": "abmil", "id": f"abmil_{n}", "width": 8 * n} for n in range(1, 11)],
    "cv": {"seeds": [0, 1, 2]},
}
SWEEP = {"train.learning_rate": [1e-5, 3e-5, 1e-4, 3e-4, 1e-3], "select.top_k": [50, 100, 200]}
CASES = {
    "one": (200, TWO, {"models": ["abmil"]}),
    "sweep": (1000, TWO, {"models": ["tod_mil"], "sweep": SWEEP | {"models.0.layers": [1, 2]}}),
    "classes": (10_000, TWO, TEN),
    "survival": (10_000, (), TEN),
}

if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        (slides, classes, settings), folder = CASES[name], Path(sys.argv[1], name)
        plan, folds = made_up_folds(folder, slides, classes, **settings)
        start = time.process_time()
        summary, models = summary_of(plan, folds), by_model(folds)
        summarised = time.process_time()
        for label in explained_models(summary):
            worst_mistakes(models[label])
        write_report(folder, summary, models, [], plan.store)
        print(
            f"{name}: {slides:,} slides, {len(models)} models; statistics "
            f"{summarised - start:.1f} s, report {time.process_time() - summarised:.1f} s, "
            f"{(folder / 'report.html').stat().st_size / 1e6:.2f} MB"
        )
