"""The workers of a run. Ray starts only when there is work for it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import islice
from typing import Any, Self

from gigamil.data.errors import InputError, SlideError
from gigamil.distributed.config import ClusterConfig
from gigamil.distributed.local import environment, local_ray
from gigamil.models.hardware import Hardware, detect_hardware, prepare_worker

RAY_SETTINGS = {
    # Or Ray Data's threads start a new cluster after shutdown.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
TASKS_IN_FLIGHT = 2000

Work = Callable[[], Any]
Failure = SlideError | InputError


class Cluster:
    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self._stack = ExitStack()
        self._started = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @cached_property
    def hardware(self) -> Hardware:
        return detect_hardware()

    def start(self) -> None:
        if not self._started:
            self._stack.enter_context(environment(RAY_SETTINGS))
            if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
                self._stack.enter_context(local_ray(self.config.cpus))
            self._started = True

    def gpu_share(self, wanted: bool = True) -> float:
        """The part of a GPU that one worker takes. Ray counts in ten-thousandths."""
        on_gpu = wanted and self.hardware.device == "cuda"
        return 10_000 // self.config.workers_per_gpu / 10_000 if on_gpu else 0

    def slots(self, gpu_share: float) -> int:
        """How many workers of one core and this part of a GPU fit at once."""
        self.start()
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return sum(
            int(min(node.get("CPU", 0), node.get("GPU", 0) / gpu_share if gpu_share else 1e9))
            for node in nodes
        )

    def run(
        self, works: Sequence[Work], gpu: bool = False
    ) -> Iterator[tuple[int, SlideError | None]]:
        """Runs each as a task, and gives its index as it ends, with its slide's failure if any."""
        if not works:
            return
        self.start()
        import ray

        # max_calls: Ray would otherwise start a new process for every task that had a GPU.
        task = ray.remote(num_cpus=1, num_gpus=self.gpu_share(gpu), max_calls=0)(attempt)
        waiting = enumerate(works)
        running: dict[Any, int] = {}
        while True:
            for index, work in islice(waiting, TASKS_IN_FLIGHT - len(running)):
                running[task.remote(work)] = index
            if not running:
                return
            (done,), _ = ray.wait(list(running))
            yield running.pop(done), slide_failure(ray.get(done))


def attempt(work: Work) -> Failure | None:
    """Returns the errors that users are to read, which Ray would wrap in a traceback."""
    prepare_worker()
    try:
        work()
    except (SlideError, InputError) as error:
        return error
    return None


def slide_failure(failure: Failure | None) -> SlideError | None:
    if isinstance(failure, InputError):
        raise failure
    return failure
