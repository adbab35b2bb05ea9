"""Folds whose test and validation sets are whole sites."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gigamil.data.cohort import Case
from gigamil.data.errors import InputError, Problems, some_of

# Large sites are dealt first. Seeds differ by seeing each size up to this many times larger.
SIZE_JITTER = 3


def sites_of_patients(cases: Collection[Case]) -> dict[str, str]:
    """Raises unless every patient has exactly one site, and no site straddles a fixed test set."""
    if not any(case.site for case in cases):
        raise InputError(
            "cv.hold_out: no slide has a site; name the column of sites in cohort.site"
        )
    problems, sites = Problems(), defaultdict(set)
    if nowhere := sorted(case.slide_id for case in cases if not case.site):
        problems.append(
            f"cv.hold_out: slide {some_of(nowhere)} has no site; fill it in, or delete the row"
        )
    for case in cases:
        if case.site:
            sites[case.patient_id].add(case.site)
    if torn := sorted(f"{p} ({' and '.join(sorted(s))})" for p, s in sites.items() if len(s) > 1):
        problems.append(
            f"cv.hold_out: patient {some_of(torn)} is at more than one site; give all of a "
            "patient's slides one site, or merge those sites"
        )
    tested = {case.site for case in cases if case.fixed_test}
    if both := sorted({c.site for c in cases if c.site and c.site in tested and not c.fixed_test}):
        problems.append(
            f"cv.hold_out: site {some_of(both)} has slides both in and outside the test set; put "
            "each site on one side, or drop cohort.split"
        )
    problems.raise_any()
    return {patient: min(theirs) for patient, theirs in sites.items()}


def roles_by_site(
    strata: Mapping[str, str],
    sites: Mapping[str, str],
    folds: int,
    seed: int,
    validation: float | None,
) -> list[dict[str, str]]:
    """Each fold's role for each patient of `strata`.

    `validation` is the share of the untested patients to validate on. With None the test set is
    elsewhere, and the held-out sites validate.
    """
    names, site_of = np.unique([sites[patient] for patient in strata], return_inverse=True)
    kinds, kind_of = np.unique(list(strata.values()), return_inverse=True)
    if len(names) < folds:
        raise InputError(
            f"cv.hold_out: only {len(names)} sites{' outside the test set' * (not validation)}, "
            f"too few for {folds} folds; lower cv.folds, add sites, or drop cv.hold_out"
        )
    counts = np.zeros((len(names), len(kinds)))
    np.add.at(counts, (site_of, kind_of), 1)
    rng = np.random.default_rng(seed)
    parts, every = _deal(counts, [1 / folds] * folds, rng), []
    for index in range(folds):
        roles, rest = np.full(len(names), "train"), np.flatnonzero(parts != index)
        roles[parts == index] = "test" if validation else "val"
        if validation:
            roles[rest[_validating(counts[rest], validation, rng)]] = "val"
        unlearnt = kinds[(counts[roles == "train"].sum(axis=0) == 0) & (kinds != "censored")]
        if len(unlearnt) or "val" not in roles:
            lacking = f"with '{unlearnt[0]}' to train on" if len(unlearnt) else "to validate on"
            raise InputError(
                f"cv.hold_out: {len(names)} sites are too few: fold {index} has no site left "
                f"{lacking}; raise cv.folds, add sites, or drop cv.hold_out"
            )
        every.append(dict(zip(strata, roles[site_of].tolist(), strict=True)))
    return every


def _deal(counts: np.ndarray, wanted: Sequence[float], rng: np.random.Generator) -> np.ndarray:
    """Each site goes to the part where it least raises the chi-square of the strata's shares."""
    shares = counts / counts.sum(axis=0).clip(1)
    sizes = shares.sum(axis=1) * rng.uniform(1, SIZE_JITTER, len(shares))
    loads, parts = np.zeros((len(wanted), counts.shape[1])), np.zeros(len(counts), int)
    for site in np.argsort(-sizes):
        costs = (2 * loads + shares[site]) @ shares[site] / wanted
        parts[site] = np.lexsort((loads.sum(axis=1), costs.round(12)))[0]
        loads[parts[site]] += shares[site]
    return parts


def _validating(counts: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Which sites validate. Training keeps every stratum, and validation gets all it can."""
    chosen = _deal(counts, [1 - share, share], rng) == 1
    smallest_first = np.argsort(counts.sum(axis=1), kind="stable")
    for site in smallest_first:
        if counts[site, counts[~chosen].sum(axis=0) == 0].any():
            chosen[site] = False
    for site in smallest_first:
        is_needed = counts[site, counts[chosen].sum(axis=0) == 0].any()
        is_spare = (counts[~chosen].sum(axis=0) > counts[site])[counts[site] > 0].all()
        chosen[site] |= is_needed and is_spare
    return chosen
