"""Of a sweep's variants of one model, each fold's best on its own validation patients."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from gigamil.jobs.training_stage import FoldResult, title_of


def winners(folds: Iterable[FoldResult]) -> list[FoldResult]:
    """As the folds of a model `ID.best`, whose test figures the choice has not flattered."""
    rivals: dict[tuple[str, int, int], list[FoldResult]] = defaultdict(list)
    for each in folds:
        if each.swept:
            rivals[each.swept.model, each.fold.seed, each.fold.index].append(each)
    chosen = []
    for (name, *_), theirs in rivals.items():
        if len(theirs) > 1:
            best = max(theirs, key=_merit)
            model = best.job.model.model_copy(update={"id": f"{name}.best"})
            job = replace(best.job, model=model, title=title_of(model, best.fold))
            chosen.append(replace(best, job=job, stands_for=best.job.model.label))
    return chosen


def _merit(result: FoldResult) -> tuple[float, float]:
    """The main metric; where that ties or is undefined, the loss."""
    main = result.val_metrics[result.job.task.headline[0]]
    return -math.inf if main is None else main, -result.history[result.best_epoch - 1]["val_loss"]
