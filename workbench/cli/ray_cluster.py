"""Runs a folder's jobs on a Ray cluster. The model and the files go through Ray, so no disk need be shared."""

import contextlib
import io
import logging
import socket
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Literal
from urllib.parse import urlsplit

import torch
import whisper

from .. import runtime
from ..io.audio import open_local_file
from .discovery import Job
from .folder_jobs import Aligned, Options, Outcome, align_file, describe_failure, transcript_bytes

_MAX_THREADS = 4  # a worker gains little from more threads, so a large machine gets several workers
_RETRIES = 3
_POLL_SECONDS = 5  # how often to check whether machines have joined the cluster


class _Worker:
    """Aligns recordings on one machine. It is a Ray actor and not a task, because it must keep one GPU for life.

    Ray may reuse a task's process with another GPU id, which CUDA ignores once it has been initialised.
    """

    model: whisper.Whisper

    def load(self, model: whisper.Whisper, device: str, threads: int) -> bool:
        """Move the model to the device, or return False if this worker has no CUDA.

        That happens because Ray also counts Apple's and Intel's GPUs as GPUs.
        """
        if device == "cuda" and not torch.cuda.is_available():
            return False
        torch.set_num_threads(threads)
        self.model = model.to(device)
        return True

    def align(
        self, name: str, audio: bytes, transcript: tuple[str, bytes] | None, options: Options, makes_clips: bool
    ) -> Any:
        """Return the result, or a message if it failed.

        Names are strings, as Linux cannot unpickle a Windows `Path`.
        """
        try:
            return align_file(self.model, name, io.BytesIO(audio), transcript, options, makes_clips, progress=False)
        except Exception as error:  # one bad file must not stop the others
            return describe_failure(name, error)


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to the Ray cluster at `address` for the duration of the block, or raise a ConnectionError."""
    try:
        import ray
    except ImportError as error:
        raise ConnectionError("--ray needs Ray; install this package with its extra, as in '.[ray]'") from error
    try:
        if address != "auto":  # test the address first, as Ray itself would retry for many minutes
            place = urlsplit(address if "://" in address else f"//{address}")
            if not place.hostname or not place.port:
                raise ValueError("an address is HOST:PORT, or auto")
            socket.create_connection((place.hostname, place.port), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise ConnectionError(
            f"there is no Ray cluster to join at {address}: {' '.join(str(error).split())}"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _machines() -> list[dict[str, float]]:
    """Return the resources of each live machine of the cluster."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _capacity(gpus: int, threads: int) -> int:
    """Return how many workers with that many GPUs and threads fit in the cluster now."""
    fitting = [(node.get("CPU", 0) // threads, node.get("GPU", 0)) for node in _machines()]
    return int(sum(min(by_cpu, by_gpu) if gpus else by_cpu for by_cpu, by_gpu in fitting))


def outcomes(model: whisper.Whisper, jobs: Sequence[Job], options: Options, device: str | None) -> Iterator[Outcome]:
    """Run the jobs on the cluster, and yield their outcomes as they finish. The job of a dead worker goes to another.

    Retries are counted here, because Ray retries without limit when it kills a worker for lack of memory.
    """
    import ray

    nodes, asked_for = _machines(), device
    device = device or ("cuda" if any(node.get("GPU") for node in nodes) else "cpu")
    kind, gpus = ("GPU", 1) if device == "cuda" else ("CPU", 0)
    if not (able := [node for node in nodes if node.get(kind, 0) >= 1 and node.get("CPU", 0) >= 1]):
        raise ConnectionError(f"the Ray cluster has no machine with a {kind} to work on")
    threads = 1 if gpus else int(min(_MAX_THREADS, *(node["CPU"] for node in able)))
    actor, stored = ray.remote(num_cpus=threads, num_gpus=gpus)(_Worker), ray.put(model)

    waiting = deque((job, 0) for job in jobs)  # each with the number of workers that have died on it
    idle: list[Any] = []
    without_cuda: list[Any] = []  # these workers stay alive, so that Ray does not offer their GPUs again
    starting: dict[Any, Any] = {}
    running: dict[Any, tuple[Any, Job, int]] = {}
    capacity, failed_starts, last_error = 0, 0, ""
    while waiting or running:
        if capacity != (capacity := _capacity(gpus, threads)):
            failed_starts = 0
        if without_cuda and len(without_cuda) >= capacity:
            for worker in (*without_cuda, *starting.values()):
                ray.kill(worker)
            if asked_for:
                raise ConnectionError("PyTorch can use none of the Ray cluster's GPUs; pass --device cpu")
            print("workbench: PyTorch can use none of the Ray cluster's GPUs, so its CPUs work", file=sys.stderr)
            yield from outcomes(model, [job for job, _ in waiting], options, "cpu")
            return
        # Request one worker more than fits, so that an autoscaler sees demand. Stop replacing workers that fail to
        # start.
        wanted = capacity + 1 - len(without_cuda) - max(failed_starts - _RETRIES, 0)
        for _ in range(min(wanted - len(running), len(waiting)) - len(idle) - len(starting)):
            worker = actor.remote()
            starting[worker.load.remote(stored, device, threads)] = worker
        if not (idle or starting or running):
            raise ConnectionError(f"no worker could start on the Ray cluster: {last_error}")
        while waiting and idle:
            job, deaths = waiting.popleft()
            try:
                with open_local_file(job.audio) as file:
                    call = idle[-1].align.remote(
                        str(job.audio), file.read(), transcript_bytes(job), options, job.makes_clips
                    )
                running[call] = idle.pop(), job, deaths
            except (OSError, ValueError, MemoryError) as error:
                yield job, describe_failure(job.audio, error)
        while idle:  # nothing is waiting. A retry gets a new worker, as an idle one may die unnoticed
            ray.kill(idle.pop())
        for call in ray.wait([*running, *starting], timeout=_POLL_SECONDS)[0] if waiting or running else ():
            worker, task, deaths = running.pop(call) if call in running else (starting.pop(call), None, 0)
            try:
                outcome: Aligned | str | Literal[False] = ray.get(call)
            except ray.exceptions.RayError as error:
                ray.kill(worker)
                for_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
                last_error = "Ray killed it for lack of memory" if for_memory else runtime.describe(error)
                if task is None:
                    failed_starts += 1
                elif deaths < _RETRIES:
                    waiting.append((task, deaths + 1))
                else:
                    yield task, f"{task.audio}: {deaths + 1} workers died on it. The last: {last_error}"
                continue
            if outcome is False:
                without_cuda.append(worker)
                continue
            idle.append(worker)
            if task is None:
                failed_starts = 0
            else:
                yield task, outcome
