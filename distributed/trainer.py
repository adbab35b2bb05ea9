"""Ray Train's trainer, as the folds need it."""

import threading
import time
from contextlib import suppress
from typing import Any

import ray
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

WATCH_SECONDS = 0.5


class EndsWithBoard(ControllerCallback):
    """Aborts the training once the board is gone. Off the main thread, `fit` has no other stop."""

    def __init__(self, board: Any) -> None:
        self._board = board

    def after_controller_start(self, train_run_context: Any) -> None:
        controller = ray.get_runtime_context().current_actor
        threading.Thread(target=self._watch, args=[controller], daemon=True).start()

    def _watch(self, controller: Any) -> None:
        with suppress(ray.exceptions.RayActorError):
            while True:
                ray.get(self._board.standing.remote())
                time.sleep(WATCH_SECONDS)
        controller.abort.remote()


class FoldTrainer(DataParallelTrainer):
    """Not TorchTrainer: that joins all workers into one world, and each fold needs its own."""

    def reserve_as(self, name: str) -> None:
        """A killed driver's hold on the cluster lasts 3 minutes, unless its name is used again."""
        object.__setattr__(self.train_run_context, "run_id", name)

    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner looks for a dashboard, and would call any other Ray on the machine for it.
        callbacks = super()._create_default_callbacks()
        return [each for each in callbacks if "PlacementGroupCleaner" not in type(each).__name__]
