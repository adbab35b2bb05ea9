"""A prediction as a run with no outcomes, whose settings come from a saved model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gigamil.data.cohort import Case, Cohort
from gigamil.data.errors import InputError, some_of
from gigamil.data.grid import MEND_MPP, PLAUSIBLE_MPP, TilingConfig
from gigamil.data.identity import MEMORY_NAME, Identities
from gigamil.data.inputs import is_feature_file
from gigamil.data.outcomes import Outcome
from gigamil.data.paths import AnyPath
from gigamil.data.provenance import misfit
from gigamil.data.slides.discovery import Source
from gigamil.data.store import Store
from gigamil.distributed.cluster import Cluster
from gigamil.jobs.config import Config
from gigamil.jobs.plan import Plan
from gigamil.jobs.planning import inspect_files
from gigamil.jobs.prediction_folder import SLIDES, STORE
from gigamil.models.encoder_files import EncoderFiles
from gigamil.models.hardware import Hardware, Precision
from gigamil.models.saved import Description, SavedModel

# A run's advice names settings, which a saved model has fixed.
MENDS = {
    MEND_MPP: "give the true µm/px with --slide-mpp",
    " or raise tiling.mpp": "",
    ", or lower tiling.min_tissue": "",
    "; lower tiling.size": "",
    "; try encoder.precision float32": "",
}


@dataclass
class PredictionPlan(Plan):
    saved: SavedModel = field(kw_only=True)

    @property
    def left_out(self) -> dict[str, str]:
        reasons = dict(self.failed)
        for theirs, ours in MENDS.items():
            reasons = {slide: reason.replace(theirs, ours) for slide, reason in reasons.items()}
        return reasons

    def drop_misfits(self) -> None:
        for slide, file in self.descriptions.items():
            if reason := _unfit(self.saved, file):
                self.failed[slide] = reason

    def check_remaining(self) -> None:
        if not self.cases:
            raise InputError(*(f"{slide}: {reason}" for slide, reason in self.left_out.items()))


def check_inputs(saved: SavedModel, sources: Mapping[str, Source], slide_mpp: float | None) -> None:
    features = [each.path for each in sources.values() if is_feature_file(each.path)]
    slides = [each.path for each in sources.values() if not is_feature_file(each.path)]
    if slides and not saved.description.encoder:
        raise InputError(
            f"{saved.folder} was trained on feature files and has no encoder, so it cannot read "
            f"{some_of(slides, 3)}; give feature files, made as its training files were"
        )
    if slides and features:
        raise InputError(
            f"the inputs are both slides ({some_of(slides, 2)}) and feature files "
            f"({some_of(features, 2)}); give one kind at a time"
        )
    if features and any(fold.weak_backbone for fold in saved.description.folds):
        raise InputError(
            f"{saved.folder} scores tiles with a fine-tuned network, which needs their pixels; "
            f"give the slides in place of {some_of(features, 3)}"
        )
    if slide_mpp is not None and not PLAUSIBLE_MPP[0] <= slide_mpp <= PLAUSIBLE_MPP[1]:
        raise InputError(f"--slide-mpp: {slide_mpp:g} µm/px cannot be right; 40× is about 0.25")


def plan_prediction(
    saved: SavedModel,
    sources: Mapping[str, Source],
    out: AnyPath,
    slide_mpp: float | None,
    cluster: Cluster,
) -> PredictionPlan:
    description, paths = saved.description, [each.path for each in sources.values()]
    has_slides = not is_feature_file(paths[0])
    cases = {slide: Case(slide, slide, Outcome(), source) for slide, source in sources.items()}
    cohort, store = Cohort(list(cases), cases), Store(out / STORE)
    # The stages ask of the cohort's folder only whether it is remote.
    folder = next((path for path in paths if not isinstance(path, Path)), paths[0]).parent
    tiling = (description.tiling or TilingConfig()).model_dump()
    tiling |= {"slide_mpp": slide_mpp, "keep": False}
    precision, hardware = "auto", cluster.hardware  # Asking also checks --device.
    if has_slides:
        precision, tiling["decoder"], cohort.notes = settle(description, hardware)
    tree = {
        "output": out,
        "cohort": {"table": out / SLIDES, "slides" if has_slides else "features": folder},
        "task": {"type": "classification"},  # No outcome is read.
        "tiling": tiling,
        "encoder": {"precision": precision},
        "cluster": cluster.config,
    }
    config, identities = Config.model_validate(tree), Identities(store.root / MEMORY_NAME)
    plan = PredictionPlan(config, "select", store, identities, cohort, saved=saved)
    if has_slides and description.encoder:
        plan.encoder = EncoderFiles(saved.entry(description.encoder), config.encoder, {}, {})
    inspect_files(plan)
    return plan


def settle(description: Description, here: Hardware) -> tuple[Precision, str, list[str]]:
    """The precision and the decoder to use here, and what to tell of any change."""
    assert description.precision and description.tiling and description.hardware
    precision, decoder = description.precision, description.tiling.decoder
    if here == description.hardware:
        return precision, decoder, []
    changes = []
    if here.device != description.hardware.device:
        changes.append(f"on {here.device} in place of {description.hardware.device}")
    if precision not in ("float32", here.precision, "float16" * (here.device == "cuda")):
        changes.append(f"in float32 in place of {precision}, which this hardware lacks")
        precision = "float32"
    if decoder not in ("cpu", here.device):
        changes.append("on tiles decoded by the CPU in place of the GPU")
        decoder = "cpu"
    note = (
        f"Unlike in training, the encoder runs {', and '.join(changes)}. "
        "Predictions can differ from those on the training hardware."
    )
    return precision, decoder, [note] if changes else []


def _unfit(saved: SavedModel, file: Mapping[str, Any]) -> str | None:
    description, again = saved.description, "extract them as for training"
    if file["width"] != (width := description.sizes.features):
        return f"its features are {file['width']} wide, and the model's {width}; {again}"
    if reason := misfit(file["facts"], description.features):
        return f"{reason}; {again}"
    if description.select and not description.folds[0].weak and "scores" not in file["parts"]:
        return (
            "it has no weak scores, which the model's training files had; add them as LNPL-MIL does"
        )
    needs_places = saved.config.without_places and description.placed_share == 1
    if needs_places and "microns" not in file["parts"]:
        mend = "give --slide-mpp" if "coords" in file["parts"] else "add its coords"
        return f"its tiles have no places in µm, which this model was trained with; {mend}"
    return None
