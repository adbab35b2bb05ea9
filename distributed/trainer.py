"""Ray Train's trainer, as the folds need it."""

from typing import Any

from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


class FoldTrainer(DataParallelTrainer):
    """Not TorchTrainer: that joins all workers into one world, and each fold needs its own."""

    def reserve_as(self, name: str) -> None:
        """A killed driver's hold on the cluster lasts 3 minutes, unless its name is used again."""
        object.__setattr__(self.train_run_context, "run_id", name)

    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner looks for a dashboard, and would call any other Ray on the machine for it.
        callbacks = super()._create_default_callbacks()
        return [each for each in callbacks if "PlacementGroupCleaner" not in type(each).__name__]
