"""MIL models, one file a paper. A new one is listed here, and nowhere else."""

from gigamil.models.mil.base import Bags, MILModel, ModelConfig, Output, Sizes
from gigamil.models.mil.dgr_mil import DGRMIL, DGRMILConfig
from gigamil.models.mil.tod_mil import TODMIL, TODMILConfig

MODEL_CONFIGS: dict[str, type[ModelConfig]] = {"tod_mil": TODMILConfig, "dgr_mil": DGRMILConfig}

__all__ = [
    "DGRMIL",
    "MODEL_CONFIGS",
    "TODMIL",
    "Bags",
    "DGRMILConfig",
    "MILModel",
    "ModelConfig",
    "Output",
    "Sizes",
    "TODMILConfig",
]
