"""What is known of a run before any compute, and the slides that are still in it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gigamil.data.bags import FeatureFile
from gigamil.data.cache import Cache
from gigamil.data.cohort import Case, Cohort
from gigamil.data.errors import InputError
from gigamil.data.grid import Grid
from gigamil.data.identity import Identities
from gigamil.data.paths import AnyPath
from gigamil.data.shards import SlideTiles
from gigamil.data.splits import Fold, check_folds
from gigamil.data.store import Entry, Store
from gigamil.jobs import STAGES
from gigamil.jobs.config import Config
from gigamil.jobs.sweep import Swept
from gigamil.jobs.weak_plan import WeakPlan
from gigamil.models.encoder_files import EncoderFiles
from gigamil.models.mil import ModelConfig


@dataclass
class Plan:
    config: Config
    until: str
    store: Store
    identities: Identities
    cohort: Cohort = field(default_factory=Cohort)
    contents: dict[str, str] = field(default_factory=dict)
    """The identity of each slide's file."""
    grids: dict[str, Grid] = field(default_factory=dict)
    descriptions: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What is known so far of each slide's features."""
    failed: dict[str, str] = field(default_factory=dict)
    """Slides with an outcome that cannot be used, and why. The run adds to these."""
    all_folds: list[Fold] = field(default_factory=list)
    weak: WeakPlan | None = None
    encoder: EncoderFiles | None = None
    backbone: EncoderFiles | None = None
    swept: Mapping[str, Swept] = field(default_factory=dict)

    def reaches(self, stage: str) -> bool:
        return STAGES.index(stage) <= STAGES.index(self.until)

    @property
    def cases(self) -> dict[str, Case]:
        """The slides that are still in the run."""
        return {name: c for name, c in self.cohort.cases.items() if name not in self.failed}

    @property
    def folds(self) -> list[Fold]:
        return [fold.without(self.failed) for fold in self.all_folds]

    @property
    def left_out(self) -> dict[str, str]:
        return self.failed | self.cohort.unlabelled

    @property
    def has_scores(self) -> bool:
        parts = [
            self.descriptions[s].get("parts", ()) for s in self.cases if s in self.descriptions
        ]
        return bool(self.config.weak) or (bool(parts) and all("scores" in each for each in parts))

    @property
    def models(self) -> tuple[ModelConfig, ...]:
        return self.config.chosen_models

    @property
    def selects(self) -> bool:
        """Whether tiles are to be scored."""
        wanted = not self.reaches("train") or any(m.bag == "selected" for m in self.models)
        return self.reaches("score") and wanted

    @property
    def needs_folds(self) -> bool:
        has_bank = self.reaches("select") and self.config.select.rule == "cohort"
        learns = self.weak.depends_on_fold if self.weak else self.selects and not self.has_scores
        return self.reaches("train") or has_bank or learns

    @property
    def cache(self) -> Cache:
        return Cache(self.config.cluster.cache_gb)

    @property
    def needs(self) -> tuple[tuple[str, AnyPath], ...]:
        """What every worker must be able to see."""
        cohort, weak = self.config.cohort, self.weak and self.weak.config
        paths = {
            "store" if self.config.store else "output": self.identities.memory,
            "cohort": cohort.slides or cohort.features,
            "weak": weak and (weak.patches or weak.annotations),
        }
        return tuple((setting, path) for setting, path in paths.items() if path)

    def slide_tiles(self, case: Case, decoder: str = "cpu") -> SlideTiles:
        assert case.source
        content = self.contents[case.slide_id]
        return SlideTiles(
            self.store, case.source, content, self.config.tiling, case.mpp, decoder, self.cache
        )

    def feature_mpp(self, case: Case) -> float | None:
        return case.mpp or self.config.tiling.slide_mpp

    def given_features(self, case: Case) -> Entry:
        """The record of a user's feature file. The file itself is read in place."""
        content = self.contents[case.slide_id]
        return self.store.entry("features", file=content, mpp=self.feature_mpp(case))

    def feature_file(self, case: Case) -> FeatureFile:
        assert case.source
        key = self.given_features(case).key
        return FeatureFile(key, case.source.path, self.feature_mpp(case), self.cache)

    def drop_misfits(self) -> None:
        """Leaves out the feature files that cannot be used with the others."""
        widths = {s: self.descriptions[s]["width"] for s in self.cases if s in self.descriptions}
        for usual, _ in Counter(widths.values()).most_common(1):
            self.failed |= {
                slide: f"its features are {width} wide and the others' {usual}; use one encoder"
                for slide, width in widths.items()
                if width != usual
            }

    def check_remaining(self) -> None:
        """Whether the slides that are left can still carry the run."""
        cohort, limit = self.cohort, self.config.cohort.max_failed
        too_many = len(self.failed) > limit * len(cohort.cases) and self.reaches("train")
        if too_many or not self.cases:
            reasons = self.failed or cohort.unlabelled
            total = len(cohort.cases) or len(reasons)
            raise InputError(
                f"{self.config.cohort.table}: {len(reasons)} of {total} slides cannot be used, "
                f"and cohort.max_failed allows {limit:.0%}",
                *(f"{slide}: {reason}" for slide, reason in reasons.items()),
            )
        if self.all_folds:
            check_folds(self.folds, cohort.cases, cohort.classes)
        if self.weak and self.all_folds:
            self.weak.check(self.folds)
