"""Top-K precision and FROC on the annotated test slides, with and without SP-LNPL."""

from typing import Any

from gigamil.data.store import Store
from gigamil.jobs.inference import Models, figure
from gigamil.models.detection import WITH, WITHOUT, Detections
from gigamil.models.resampling import Bootstrap, difference, or_none


def selection_summary(store: Store, models: Models, bootstrap: Bootstrap) -> dict[str, Any] | None:
    # Models that read selected tiles read the same ones.
    folds = next((f for f in models.values() if any(each.detections for each in f)), None)
    if not folds:
        return None
    records = [
        {slide: r for slide, r in store.records(each.detections).items() if r["measured"]}
        for each in folds
    ]
    estimates = {
        name: bootstrap.estimate(
            [Detections.of({slide: r[name] for slide, r in theirs.items()}) for theirs in records]
        )
        for name in (WITH, WITHOUT)
    }
    return {
        "slides": len(set().union(*records)),
        **{name: {k: figure(v) for k, v in theirs.items()} for name, theirs in estimates.items()},
        "gain": {k: difference(v, estimates[WITHOUT][k]) for k, v in estimates[WITH].items()},
        "folds": [
            {"seed": each.fold.seed, "fold": each.fold.index}
            | {
                name: {k: or_none(v.folds[place]) for k, v in theirs.items()}
                for name, theirs in estimates.items()
            }
            for place, each in enumerate(folds)
        ],
    }
