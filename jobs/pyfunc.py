"""A saved model as an MLflow pyfunc: its folder as it is, and this module to load it."""

import os
import tempfile
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from gigamil.data.errors import InputError
from gigamil.data.paths import AnyPath
from gigamil.data.store import copy_whole
from gigamil.jobs import predict
from gigamil.jobs.tracking_store import QUIET_MLFLOW
from gigamil.models.saved import INDEX_NAME, read_description

FOLDER_NAME = "model"
PINNED = ("gigamil", "mlflow", "torch", "timm", "transformers")
# A server calls from many threads, and one prediction uses every core.
_ONE_AT_A_TIME = threading.Lock()


def save_pyfunc(model_folder: AnyPath, destination: Path) -> None:
    """`destination` must be new or empty."""
    os.environ.update(QUIET_MLFLOW)  # Before the import, which would contact MLflow's services.
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    names = [*read_description(model_folder).files, INDEX_NAME]
    # A parameter needs a default of its own type, so zero stands for none.
    params = ParamSchema([ParamSpec("slide_mpp", "double", 0.0)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example")  # It would be a patient's file.
        save_model(
            str(destination),
            loader_module=__name__,
            signature=ModelSignature(Schema([ColSpec("string")]), params=params),
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in PINNED],
        )
    for name in names:
        copy_whole(model_folder / name, destination / FOLDER_NAME / name)


@dataclass(frozen=True)
class Predictor:
    folder: Path

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Any:
        """From a column of paths to a frame as predictions.csv. Any slide's failure is raised."""
        import pandas as pd

        paths, slide_mpp = np.ravel(model_input).tolist(), (params or {}).get("slide_mpp") or None
        with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as out:
            found = predict(self.folder, paths, out, slide_mpp=slide_mpp, ray=False, quiet=True)
        if found.left_out:
            raise InputError(*(f"{slide}: {reason}" for slide, reason in found.left_out.items()))
        for note in found.notes:
            warnings.warn(note, stacklevel=1)
        return pd.DataFrame(found.rows)


def _load_pyfunc(path: str) -> Predictor:
    """MLflow calls this by name."""
    folder = Path(path, FOLDER_NAME).resolve()
    read_description(folder)
    return Predictor(folder)
