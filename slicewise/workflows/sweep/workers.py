"""A sweep's workers: this process, and one more for each further place on the devices."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from slicewise.runs.config import Config
from slicewise.runs.job import Job
from slicewise.runs.trainers import Trainers
from slicewise.workflows.sweep.study import Search
from slicewise.workflows.sweep.trials import Trials
from slicewise_core.errors import SlicewiseError
from slicewise_core.splitting.splits import Split

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 5


def placements(trainer: Config) -> list[Config]:
    """For each device that `trainer` names, the settings that train on it alone."""
    alone = {"num_nodes": 1, "strategy": "auto"}
    trainers = Trainers(trainer | alone)
    if trainers.device.type == "cpu":
        return [alone | {"devices": 1}] * trainers.processes
    return [alone | {"devices": [index]} for index in _indices(trainer, trainers.processes)]


def _indices(trainer: Config, count: int) -> list[int]:
    named = trainer.get("devices")
    if isinstance(named, str) and "," in named:
        named = named.strip(", ").split(",")
    return list(map(int, named if isinstance(named, list | tuple) else range(count)))


@contextmanager
def other_workers(search: Search, split: Split, places: list[Config]) -> Iterator[None]:
    """Keep a process at work in each place during the block, which shares the cores with them."""
    threads = torch.get_num_threads()
    share = max(threads // (len(places) + 1), 1)
    context, level = multiprocessing.get_context("spawn"), logger.getEffectiveLevel()
    processes = [
        context.Process(target=_work, args=(search, split, place, share, level)) for place in places
    ]
    torch.set_num_threads(share)
    try:
        for process in processes:
            process.start()
        yield
        for process in processes:
            process.join(_EXIT_SECONDS)
            if process.exitcode:
                logger.warning("A worker ended with status %d.", process.exitcode)
    finally:
        torch.set_num_threads(threads)
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def _work(search: Search, split: Split, placement: Config, threads: int, level: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ["OMP_NUM_THREADS"] = str(threads)  # For XGBoost, which is not loaded yet.
    torch.set_num_threads(threads)
    ours = logging.getLogger("slicewise")
    ours.addHandler(logging.StreamHandler())
    ours.setLevel(level)
    config = search.plan.config
    try:
        data = Job(config | {"trainer": config["trainer"] | placement}).data
        data.split = split
        trials = Trials(search, data, placement)
        with search.join() as study:
            study.work(trials.evaluate)
    except SlicewiseError as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        return


def _end_with_parent() -> None:
    """A killed sweep leaves no worker behind to hold a GPU."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
