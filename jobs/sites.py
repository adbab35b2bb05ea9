"""Site confounding: each site's metrics, and how well the site alone predicts the outcome."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gigamil.data.cohort import Case
from gigamil.jobs.inference import Models, by_seed, describe, share_test_slides
from gigamil.jobs.training_stage import FoldResult
from gigamil.models.forecasts import Forecast
from gigamil.models.resampling import Bootstrap, mean_of_defined, or_none
from gigamil.models.tasks import Scored

HELD_OUT = (
    "No test site is among its fold's training sites, so the site alone predicts nothing here."
)
SHARED = (
    "The site alone is fitted on each fold's training patients. A model can score as much by "
    "recognising sites; set cv.hold_out: site to test it on new ones."
)


def site_summary(
    cases: Mapping[str, Case], models: Models, bootstrap: Bootstrap
) -> dict[str, Any] | None:
    if not any(case.site for case in cases.values()):
        return None
    folds = next(iter(models.values()))
    held_out = not any(
        {case.site for case in each.test.cases if case.site}
        & {cases[slide].site for slide in each.fold.slides("train")}
        for each in folds
    )
    alone = None if held_out else [_site_alone(each, cases) for each in folds]
    tested: dict[str | None, list[Case]] = defaultdict(list)
    for case in {case.slide_id: case for each in folds for case in each.test.cases}.values():
        tested[case.site].append(case)
    sites = sorted(tested, key=lambda site: (-len(tested[site]), site or ""))
    metrics = {label: _per_site(theirs, cases, sites) for label, theirs in models.items()}
    return {
        "held_out": held_out,
        "note": HELD_OUT if held_out else SHARED,
        "site_alone": alone and describe(folds, alone, bootstrap),
        "per_site": [
            {
                "site": site,
                "slides": len(tested[site]),
                "patients": len({case.patient_id for case in tested[site]}),
                "outcomes": dict(sorted(Counter(c.outcome.stratum for c in tested[site]).items())),
                "models": {label: theirs[place] for label, theirs in metrics.items()},
            }
            for place, site in enumerate(sites)
        ],
    }


def _site_alone(result: FoldResult, cases: Mapping[str, Case]) -> Forecast:
    """Predicts each site's training rates, as if it also had one average patient."""
    task, fold = result.job.task, result.fold
    tallies: dict[str | None, list[np.ndarray]] = defaultdict(list)
    training = [cases[slide] for slide in fold.slides("train")]
    for case in {(case.patient_id, case.site, case.outcome): case for case in training}.values():
        tallies[case.site].append(task.tally(case.outcome))
    average = np.mean([tally for theirs in tallies.values() for tally in theirs], axis=0)
    logits = {site: task.logits_of(sum(theirs, average)) for site, theirs in tallies.items()}
    unseen = task.logits_of(average)

    def scored(role: str) -> Scored:
        theirs = [cases[slide] for slide in fold.slides(role)]
        return Scored(theirs, np.array([logits.get(case.site, unseen) for case in theirs]))

    train = scored("train")
    return task.forecast(scored("test"), train, task.calibrate(train, scored("val")))


def _per_site(
    folds: Sequence[FoldResult], cases: Mapping[str, Case], sites: Sequence[str | None]
) -> list[dict[str, float | None]]:
    """A site has few patients in any one fold, so a seed's folds are pooled where they differ."""
    measures, places = [], {site: place for place, site in enumerate(sites)}
    for seed in by_seed(folds):
        for group in [[each] for each in seed] if share_test_slides(seed) else [seed]:
            pooled = type(group[0].forecast).pooled([each.forecast for each in group])
            theirs = np.array([places[cases[slide].site] for slide in pooled.rows.tolist()])
            measures.append(pooled.measure(1.0 * (theirs[:, None] == np.arange(len(sites)))))
    means = {
        name: mean_of_defined(np.stack([each[name] for each in measures]))
        for name in folds[0].job.task.per_site
    }
    return [
        {name: or_none(mean[place]) for name, mean in means.items()} for place in places.values()
    ]
