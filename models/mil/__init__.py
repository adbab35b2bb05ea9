"""MIL models, one file a paper. A new one is listed here, and nowhere else."""

from pathlib import Path

from gigamil.data.settings import did_you_mean
from gigamil.models.mil.abmil import ABMILConfig
from gigamil.models.mil.bagwise import BagOutput, BagwiseModel
from gigamil.models.mil.base import Bags, MILModel, ModelConfig, Output, Sizes, Step
from gigamil.models.mil.clam import CLAMConfig
from gigamil.models.mil.dgr_mil import DGRMIL, DGRMILConfig
from gigamil.models.mil.dsmil import DSMILConfig
from gigamil.models.mil.dtfd_mil import DTFDMILConfig
from gigamil.models.mil.own import own_config
from gigamil.models.mil.patch_gcn import PatchGCNConfig
from gigamil.models.mil.pooling import PoolingConfig
from gigamil.models.mil.tod_mil import TODMIL, TODMILConfig
from gigamil.models.mil.transmil import TransMILConfig

MODEL_CONFIGS: dict[str, type[ModelConfig]] = {
    "tod_mil": TODMILConfig,
    "dgr_mil": DGRMILConfig,
    "mean_pool": PoolingConfig,
    "max_pool": PoolingConfig,
    "abmil": ABMILConfig,
    "clam_sb": CLAMConfig,
    "clam_mb": CLAMConfig,
    "dsmil": DSMILConfig,
    "transmil": TransMILConfig,
    "dtfd_mil": DTFDMILConfig,
    "patch_gcn": PatchGCNConfig,
}
DEFAULT_MODELS = ("tod_mil", "dgr_mil")


def config_class(name: str, folder: Path = Path()) -> type[ModelConfig]:
    """One of ours by its name, or a user's by `MODULE:CLASS`, looked for in `folder` first."""
    if name in MODEL_CONFIGS:
        return MODEL_CONFIGS[name]
    if ":" in name:
        return own_config(name, folder)
    raise ValueError(
        f"no model '{name}'{did_you_mean(name, MODEL_CONFIGS)}; there are "
        f"{', '.join(MODEL_CONFIGS)}, and your own as MODULE:CLASS"
    )


__all__ = [
    "DEFAULT_MODELS",
    "DGRMIL",
    "MODEL_CONFIGS",
    "TODMIL",
    "BagOutput",
    "Bags",
    "BagwiseModel",
    "DGRMILConfig",
    "MILModel",
    "ModelConfig",
    "Output",
    "Sizes",
    "Step",
    "TODMILConfig",
    "config_class",
]
