"""Runs a folder's jobs on a Ray cluster. The model and the files go through Ray, so no disk need be shared."""

import contextlib
import itertools
import logging
import socket
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import torch
import whisper

from . import transcripts
from .audio import opened
from .folders import Job, Outcome, attempt, why
from .result import Alignment

_MOST_THREADS = 4  # a worker gains little from more, so a large machine gets several
_RETRIES = 3
_models: dict[tuple[object, str], whisper.Whisper] = {}  # in a worker


def _work(
    stored: list[Any], device: str, threads: int, job: Job, language: str | None, sent: tuple[bytes, bytes | None]
) -> Alignment | str:
    """The model's reference is in a list, or Ray would unpack the model for every job."""
    import ray

    if (key := (stored[0], device)) not in _models:
        torch.set_num_threads(threads)
        _models.clear()
        _models[key] = ray.get(stored[0]).to(device)
    return attempt(_models[key], job, language, sent)


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    try:
        import ray
    except ImportError as error:
        raise ConnectionError("--ray needs Ray; install this package with its extra, as in '.[ray]'") from error
    try:
        if address != "auto":  # Ray itself would try for many minutes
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


def outcomes(
    model: whisper.Whisper, jobs: Sequence[Job], language: str | None, device: str | None
) -> Iterator[Outcome]:
    """In the order that they finish. The job of a worker that dies goes to another."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    device = device or ("cuda" if any(node.get("GPU") for node in nodes) else "cpu")
    kind = "GPU" if device == "cuda" else "CPU"
    if not (able := [node for node in nodes if node.get(kind, 0) >= 1 and node.get("CPU", 0) >= 1]):
        raise ConnectionError(f"the Ray cluster has no machine with a {kind} to work on")
    threads = 1 if device == "cuda" else int(min(_MOST_THREADS, *(node["CPU"] for node in able)))
    needs = {"num_cpus": threads, "num_gpus": int(device == "cuda"), "max_retries": _RETRIES, "max_calls": 0}
    task, stored, waiting = ray.remote(**needs)(_work), [ray.put(model)], iter(jobs)
    running: dict[Any, Job] = {}
    while True:
        room = 2 * max(int(ray.cluster_resources().get(kind, 0)) // threads, 1) - len(running)  # files are large
        for job in (taken := list(itertools.islice(waiting, max(room, 0)))):
            try:
                with opened(job.audio) as file:
                    sent = file.read(), transcripts.read_bytes(job.transcript) if job.transcript else None
                running[task.remote(stored, device, threads, job, language, sent)] = job
            except (OSError, ValueError, MemoryError) as error:
                yield job, why(job, error)
        if not running and not taken:
            return
        for done in ray.wait(list(running))[0]:
            job = running.pop(done)
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = why(job, error)
            yield job, outcome
