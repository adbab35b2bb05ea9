"""SP-LNPL's `cohort` rule by brute force."""

import numpy as np


def neighbours(query, patient, bank, patients, count):
    distances = ((bank.astype(np.float64) - query) ** 2).sum(axis=1)
    others = [row for row in range(len(bank)) if patients[row] != patient]
    return sorted(others, key=lambda row: (distances[row], row))[:count]


def select(features, scores, patient, bank, bank_scores, patients, config):
    is_roi = bank_scores > np.median(bank_scores.astype(np.float64))
    ranking = sorted(range(len(scores)), key=lambda tile: (-scores[tile], tile))
    survivors = []
    for tile in ranking[: 10 * config.top_k]:
        near = neighbours(features[tile], patient, bank, patients, config.super_patch)
        if near and is_roi[near].mean() > config.roi_threshold:
            survivors.append(tile)
    chosen = [*survivors, *(tile for tile in ranking if tile not in survivors)][: config.top_k]
    return sorted(chosen, key=ranking.index)
