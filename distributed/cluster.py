"""The workers of a run. Ray starts, or is joined, only when there is work for it."""

import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import islice
from typing import Any, Self, TypeVar

from gigamil.data.errors import InputError, SlideError
from gigamil.data.paths import NO_METADATA
from gigamil.distributed.config import ClusterConfig
from gigamil.distributed.local import environment, local_ray
from gigamil.distributed.worker import Failure, Needs, Work, attempt, slide_failure
from gigamil.models.hardware import Hardware, common_hardware, detect_hardware

T = TypeVar("T")
Outcomes = Generator[tuple[int, SlideError | None], None, None]
"""The index of each piece of work as it ends, with its slide's failure if any."""

RAY_SETTINGS = {
    # Or Ray Data's threads start a new cluster after shutdown.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
TASKS_IN_FLIGHT = 2000
POLL_SECONDS = 0.5
FRUITLESS_TRIES = 4


class WorkersDied(OSError):
    """Or were taken away. What they had finished is stored."""


class Cluster:
    def __init__(
        self,
        config: ClusterConfig,
        needs: Needs = (),
        tell: Callable[[str], None] = print,
        name: str = "",
    ) -> None:
        """`name` is the same for every start of one run."""
        self.name = name or uuid.uuid4().hex
        self.config, self.needs, self._tell = config, needs, tell
        running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self.is_private = not running and os.environ.get("RAY_ADDRESS", "local") == "local"
        self._stack = ExitStack()
        self._started = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self) -> None:
        if self._started:
            return
        self._stack.enter_context(environment(RAY_SETTINGS))
        on_termination = signal.getsignal(signal.SIGTERM)
        if self.is_private:
            self._stack.enter_context(local_ray(self.config.cpus))
        else:
            import ray

            if not ray.is_initialized():
                ray.init(
                    runtime_env={"env_vars": {NO_METADATA: os.environ.get(NO_METADATA, "true")}}
                )
                self._stack.callback(ray.shutdown)
        # Ray's own handler would end the program with a stack dump, in place of the caller's.
        if callable(on_termination) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)
        self._started = True

    @cached_property
    def device(self) -> str:
        if self.config.device != "auto":
            return self.config.device
        if self.is_private:
            return detect_hardware().device
        return "cuda" if self._slots(1) else "cpu"

    @cached_property
    def hardware(self) -> Hardware:
        """The workers', which need not be the driver's."""
        if self.is_private:
            if self.device == "cuda" and detect_hardware().device != "cuda":
                raise InputError("cluster.device: this machine has no GPU that torch can use")
            return detect_hardware(self.device)
        ((_, nodes),) = self.despite_deaths(self._probe, [None])
        return common_hardware(nodes)

    def _probe(self, _: object) -> Iterator[tuple[int, list[Hardware]]]:
        self.require(1, self.gpu_share())
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        probe: Any = ray.remote(num_cpus=0, num_gpus=self.gpu_share(), max_calls=0)(detect_hardware)
        places = (
            NodeAffinitySchedulingStrategy(node, False) for node in self._slots(self.gpu_share())
        )
        yield (
            0,
            ray.get([probe.options(scheduling_strategy=at).remote(self.device) for at in places]),
        )

    def gpu_share(self, wanted: bool = True) -> float:
        """The part of a GPU that one worker takes. Ray counts in ten-thousandths."""
        on_gpu = wanted and self.device == "cuda"
        return 10_000 // self.config.workers_per_gpu / 10_000 if on_gpu else 0

    def _slots(self, share: float) -> dict[str, int]:
        """How many workers of one core and this part of a GPU fit on each node that takes any."""
        self.start()
        import ray

        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        slots = {
            node: int(min(has.get("CPU", 0), has.get("GPU", 0) / share + 1e-6 if share else 1e9))
            for node, has in nodes.items()
        }
        return {node: count for node, count in slots.items() if count}

    def slots(self, share: float) -> int:
        return sum(self._slots(share).values())

    def require(self, workers: int, share: float) -> int:
        """The number of workers that fit, once it is at least `workers`. Never waits for ever."""
        if (slots := self.slots(share)) >= workers:
            return slots
        import ray

        wanted = f"{workers} × (1 CPU + {share:g} GPU)" if share else f"{workers} CPU"
        deadline = time.monotonic() + 60 * self.config.wait_minutes * (not self.is_private)
        if not self.is_private:
            self._tell(f"Waiting up to {self.config.wait_minutes:g} min for room for {wanted}")
        # A placement group that is waiting is what tells an autoscaler to add nodes.
        demand = ray.util.placement_group([{"CPU": 1, "GPU": share}] * workers)
        try:
            while (slots := self.slots(share)) < workers:
                if time.monotonic() >= deadline:
                    raise InputError(
                        f"cluster: the run needs {wanted} at once, and there is room for {slots}; "
                        "add workers, or change cluster.device or train.workers_per_fold"
                    )
                time.sleep(POLL_SECONDS)
        finally:
            ray.util.remove_placement_group(demand)
        return slots

    def run(self, works: Sequence[Work], gpu: bool = False) -> Outcomes:
        """Runs each as a task."""

        def as_tasks(waiting: Sequence[Work]) -> Outcomes:
            share = self.gpu_share(gpu)
            self.require(1, share)
            import ray

            # max_calls: Ray would otherwise start a new process for every task that had a GPU.
            task: Any = ray.remote(num_cpus=1, num_gpus=share, max_calls=0)(attempt)
            started = (task.remote(work, self.needs) for work in waiting)
            for index, failure in self.completed(started, TASKS_IN_FLIGHT, share):
                yield index, slide_failure(failure)

        return self.despite_deaths(as_tasks, works)

    def completed(
        self, started: Iterator[Any], in_flight: int, share: float, workers: int = 1
    ) -> Iterator[tuple[int, Failure | None]]:
        """The index and answer of each of these calls, which need `workers` workers to end."""
        import ray

        waiting, running = enumerate(started), dict[Any, int]()
        while True:
            running |= {call: index for index, call in islice(waiting, in_flight - len(running))}
            if not running:
                return
            done, _ = ray.wait(list(running), timeout=POLL_SECONDS)
            if not done and self.slots(share) < workers:
                raise WorkersDied("their nodes are gone")
            for call in done:
                yield running.pop(call), ray.get(call)

    def despite_deaths(
        self, run: Callable[[Sequence[T]], Iterator[tuple[int, Any]]], works: Sequence[T]
    ) -> Generator[tuple[int, Any], None, None]:
        """Runs what is unfinished again whenever workers die, as long as that gets anywhere."""
        waiting, fruitless = dict(enumerate(works)), 0
        while waiting:
            self.start()
            from ray.exceptions import RayError

            indices = list(waiting)
            try:
                for position, outcome in run(list(waiting.values())):
                    if indices[position] in waiting:
                        del waiting[indices[position]]
                        fruitless = 0
                        yield indices[position], outcome
            except (RayError, WorkersDied) as error:
                print(f"Going on after: {error}", file=sys.stderr)
                fruitless += 1
                if fruitless == FRUITLESS_TRIES:
                    raise WorkersDied(
                        f"workers died {fruitless} times in a row ({type(error).__name__}), "
                        "perhaps for lack of memory; see run.log"
                    ) from error
