"""One slide's heatmaps, from what its folds have stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gigamil.data.bags import FeatureFile
from gigamil.data.features import Bag, usual_step
from gigamil.data.heatmaps import Canvas, Heatmap, write_geojson, write_picture
from gigamil.data.paths import AnyPath
from gigamil.data.shards import SlideTiles
from gigamil.models.mil import DGRMILConfig
from gigamil.models.scoring import Selecting
from gigamil.models.trained import Judging, stored_verdict

GEOJSON_NAME = "tiles.geojson"
FILE_NAMES = (
    r"tiles\.geojson|(attention|weak_score|weak_score_after|selected|global_vector_.+)\.jpg"
)
# Or a single tile could leave all the others one colour.
HOTTEST_QUANTILE = 0.995


@dataclass(frozen=True)
class Drawing:
    heading: str
    features: FeatureFile
    tiles: SlideTiles | None
    selectings: Sequence[Selecting]
    """One a fold, or none for a model that reads all tiles."""
    judgings: Sequence[Judging]
    first_fold: tuple[int, int]
    """Its seed and number."""
    folder: AnyPath

    def __call__(self) -> None:
        bag = self.features.load()
        heatmaps = list(self._heatmaps(bag))
        if bag.coords is None:
            assert bag.microns is not None
            canvas = Canvas.blank(bag.microns, usual_step(bag.microns))
        else:
            side = float(bag.span or usual_step(bag.coords))
            canvas = Canvas.over(self.tiles) if self.tiles else Canvas.blank(bag.coords, side)
            corners = bag.coords - (bag.origin or (0, 0))
            write_geojson(self.folder / GEOJSON_NAME, corners, side, heatmaps)
        for heatmap in heatmaps:
            write_picture(self.folder / f"{heatmap.name}.jpg", canvas, heatmap, self.heading)

    def _heatmaps(self, bag: Bag) -> Iterator[Heatmap]:
        """F folds, N tiles."""
        shape = len(self.judgings), len(bag.features)
        mean = f"mean of {shape[0]} folds" if shape[0] > 1 else "one fold"
        selections = [each.entry.arrays() for each in self.selectings]
        read = [each["indices"] for each in selections] or [np.arange(shape[1])] * shape[0]
        attention_FN, read_FN = np.zeros(shape), np.zeros(shape, bool)
        for fold, (judging, tiles) in enumerate(zip(self.judgings, read, strict=True)):
            attention_FN[fold, tiles] = len(tiles) * stored_verdict(judging.entry).attention_QN[0]
            read_FN[fold, tiles] = True
        shown = read_FN.max(axis=0)
        yield _attention("attention", f"Attention, {mean}", attention_FN.mean(axis=0), shown)
        if isinstance(self.judgings[0].config, DGRMILConfig):
            yield from self._global_vectors(read[0], read_FN[0])
        if not selections:
            return
        log_odds_FN = np.array([each.slide.scored(bag).scores for each in self.selectings], float)
        chances_FN = np.exp(-np.logaddexp(0, -log_odds_FN))
        title = f"Weak classifier's probability before SP-LNPL, {mean}"
        yield Heatmap("weak_score", title, chances_FN.mean(axis=0), (0, 1))
        for chances, selection in zip(chances_FN, selections, strict=True):
            chances[selection["dropped"]] = 0
        title = f"Weak classifier's probability after SP-LNPL, {mean}; a dropped tile counts 0"
        yield Heatmap("weak_score_after", title, chances_FN.mean(axis=0), (0, 1))
        title = "Selected tiles, by the share of folds that chose them"
        yield Heatmap("selected", title, read_FN.mean(axis=0), (0, 1), shown)

    def _global_vectors(self, tiles: np.ndarray, shown: np.ndarray) -> Iterator[Heatmap]:
        """Those of different folds are unrelated, so they are never averaged."""
        seed, fold = self.first_fold
        for number, row in enumerate(stored_verdict(self.judgings[0].entry).attention_QN[1:], 1):
            values = np.zeros(len(shown))
            values[tiles] = len(tiles) * row
            title = f"Attention of global vector {number} of seed {seed}, fold {fold}"
            yield _attention(
                f"global_vector_{number}_seed_{seed}_fold_{fold}", title, values, shown
            )


def _attention(name: str, title: str, values: np.ndarray, shown: np.ndarray) -> Heatmap:
    low, high = np.quantile(values[shown], [0, HOTTEST_QUANTILE], method="higher").tolist()
    high = high if high > low else values.max()
    limits = (low, high) if high - low > 1e-4 else (0, 2 * max(high, 1))
    return Heatmap(name, f"{title}; 1 is an even share", values, limits, shown)
