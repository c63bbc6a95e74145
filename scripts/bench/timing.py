"""Checking that entrants agree, then timing them in turns."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch

from slicewise_core.data.threads import usable_cores

CORES = usable_cores()
HEADER = (
    "| Work | Device | Slices | Size | Slicewise, ms | Peer | Peer, ms | Ratio "
    "| Peak MB, ours / peer |\n"
    "|---|---|--:|--:|--:|---|--:|--:|--:|"
)
_MOST_REPEATS = 15


def devices() -> list[torch.device]:
    return [torch.device(name) for name in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]]


@dataclass
class Entrant:
    """`run` maps cases to values on the host, so it has waited for its device when it returns.

    With `in_workers`, the memory that counts is that of the children of the process `pid`.
    """

    name: str
    run: Callable[[Any], Any]
    in_workers: bool = False
    checked: bool = True
    pid: int | None = None


@dataclass
class Contest:
    """One job. The first `warm_up` cases serve to warm up and to compare values."""

    work: str
    size: int | str
    cases: Sequence[Any]
    device: torch.device
    ours: Entrant
    peers: list[Entrant]
    rtol: float = 1e-3
    atol: float = 1e-3
    least_agreement: float = 1.0
    warm_up: int = 32

    def check(self) -> None:
        sample = self.cases[: self.warm_up]
        ours = np.asarray(self.ours.run(sample))
        for peer in self.peers:
            theirs = np.asarray(peer.run(sample))
            agreement = np.isclose(ours, theirs, self.rtol, self.atol).mean() if peer.checked else 1
            if agreement < self.least_agreement:
                raise SystemExit(f"{self.work}: {agreement:.2%} of values agree with {peer.name}.")

    def rows(self, seconds: float, cpu_time: bool = False) -> Iterator[str]:
        """A table row per peer. Turns go on until `seconds` are spent, and medians are taken."""
        self.check()
        entrants = [self.ours, *self.peers]
        measure = self._cpu_time if cpu_time else self._measure
        turns: list[list[tuple[float, float]]] = []
        deadline = time.perf_counter() + seconds
        while not turns or (time.perf_counter() < deadline and len(turns) < _MOST_REPEATS):
            turns.append([measure(entrant) for entrant in entrants])
        (ours, our_peak), *others = (
            (statistics.median(took for took, _ in each), max(peak for _, peak in each))
            for each in zip(*turns, strict=True)
        )
        for peer, (theirs, peak) in zip(self.peers, others, strict=True):
            yield (
                f"| {self.work} | {self.device.type} | {len(self.cases):,} | {self.size} "
                f"| {ours * 1e3:,.1f} | {peer.name} | {theirs * 1e3:,.1f} | {theirs / ours:.1f}× "
                f"| {'' if cpu_time else f'{our_peak / 1e6:,.0f} / {peak / 1e6:,.0f}'} |"
            )

    def _cpu_time(self, entrant: Entrant) -> tuple[float, float]:
        """The CPU seconds of all our processes, which others' work disturbs far less."""

        def used() -> float:
            living = sum(sum(each.cpu_times()[:4]) for each in psutil.Process().children(True))
            return living + sum(os.times()[2:4])

        others, own = used(), time.process_time()
        entrant.run(self.cases)
        return time.process_time() - own + used() - others, 0

    def _measure(self, entrant: Entrant) -> tuple[float, float]:
        """Seconds, and the peak bytes of the processes that work, or on CUDA of the card."""
        me, done, peaks = psutil.Process(entrant.pid), threading.Event(), [0]
        on_card = self.device.type == "cuda" and not entrant.in_workers

        def watch() -> None:
            while True:
                finished = done.wait(0.1)
                with suppress(psutil.Error):
                    working = me.children(recursive=True) if entrant.in_workers else [me]
                    peaks.append(sum(each.memory_info().rss for each in working))
                if finished:
                    return

        if on_card:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        started = time.perf_counter()
        entrant.run(self.cases)
        took = time.perf_counter() - started
        done.set()
        watcher.join()
        return took, torch.cuda.max_memory_allocated() if on_card else max(peaks)
