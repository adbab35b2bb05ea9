"""Each fold's tile scores, where the run has no labelled patches."""

from gigamil.data.errors import InputError
from gigamil.data.splits import patient_strata, shuffled_by_stratum
from gigamil.jobs.dispatch import Dispatcher
from gigamil.jobs.feature_stages import SlideResults
from gigamil.jobs.selection_stages import FoldTiles
from gigamil.models.instance_scorer import SCORERS, InstanceFitting, Labelled, scorer_of_new_slide
from gigamil.models.scoring import ProbeScoring
from gigamil.models.tasks import fit_task


def score_from_labels(
    dispatcher: Dispatcher, results: SlideResults, views: list[FoldTiles]
) -> None:
    plan, cases = dispatcher.plan, dispatcher.plan.cases
    fittings, scorings = {}, {}
    for view in views:
        fold = view.fold
        training = [cases[slide] for slide in fold.slides("train")]
        task = fit_task(plan.config.task, plan.cohort.classes, training)
        patients = shuffled_by_stratum(patient_strata(training), fold.seed, fold.index)
        parts = {patient: place % SCORERS for place, patient in enumerate(patients)}
        slides = [
            Labelled(results.features[case.slide_id], group, parts[case.patient_id])
            for case in training
            if (group := task.group(case.outcome)) >= 0
        ]
        if not slides:
            raise InputError(
                f"weak: in fold {fold.index} no training patient's time differs from the median, "
                "so tiles cannot be scored from it; add a weak section"
            )
        labelled = [(each.features.key, each.group, each.part) for each in slides]
        classifier = plan.store.entry("weak", instances=labelled, groups=task.groups)
        view.fitting = InstanceFitting(classifier, slides, task.groups, dispatcher.cluster.device)
        fittings[classifier] = view.fitting
        for slide in fold.roles:
            new = scorer_of_new_slide(results.tile_counts[slide])
            features, scorer = results.features[slide], parts.get(cases[slide].patient_id, new)
            entry = plan.store.entry("scores", features=features.key, weak=[classifier.key, scorer])
            scorings[entry] = slide, ProbeScoring(features, classifier, entry, scorer)
            view.scores[slide] = entry
    results.entries += [*fittings, *scorings]
    missing = plan.store.missing([*fittings, *scorings])
    unfitted = [fitting for entry, fitting in fittings.items() if entry in missing]
    dispatcher.per_cohort("weak", unfitted, "classifiers", gpu=True)
    dispatcher.per_slide("score", [job for entry, job in scorings.items() if entry in missing])
