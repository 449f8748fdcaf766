"""Fill Inductor's and Triton's disk caches for many models side by side, each in a process that runs one step."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from typing import NamedTuple

import torch

from convweld.bench import sides, timing
from convweld.bench.step import Case, initial_model, step_for

_CONTEXT_BYTES = 2 * 2**30  # what a process holds on the GPU besides a step's tensors


class Job(NamedTuple):
    case: Case
    side: str
    memory: int  # the step's peak, in bytes


def run_all(jobs: Sequence[Job], log: Callable[[str], None]) -> dict[tuple[Case, str], float]:
    """The seconds that each job's step took. A job that fails is left out, and compiles again when it is timed."""
    sides.release_memory()
    free = torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else sys.maxsize
    seconds = {}

    def work(job: Job) -> None:
        case = job.case
        command = [sys.executable, "-m", __name__, job.side, json.dumps(astuple(case))]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            seconds[case, job.side] = float(done.stdout.rpartition("seconds:")[2].split()[0])
            log(f"{case.model}, {job.side}: compiled in {seconds[case, job.side]:.0f} s")
        else:
            last_line = done.stderr.strip().rpartition("\n")[2]
            log(f"{case.model}, {job.side}: the worker ended with status {done.returncode}: {last_line}")

    schedule(jobs, work, free, os.cpu_count() or 1)
    return seconds


def schedule(jobs: Sequence[Job], work: Callable[[Job], None], memory: int, workers: int) -> None:
    """Start each job, earlier ones first, once there is room for it. One that can never fit runs alone."""
    running: list[Job] = []
    changed = threading.Condition()

    def fits(job: Job) -> bool:
        needed = sum(other.memory + _CONTEXT_BYTES for other in (*running, job))
        return not running or (len(running) < workers and needed <= memory)

    def finish(job: Job) -> None:
        try:
            work(job)
        finally:
            with changed:
                running.remove(job)
                changed.notify()

    waiting, futures = list(jobs), []
    with ThreadPoolExecutor(workers) as pool, changed:
        while waiting:
            if job := next(filter(fits, waiting), None):
                waiting.remove(job)
                running.append(job)
                futures.append(pool.submit(finish, job))
            else:
                changed.wait()
    for future in futures:
        future.result()


def _first_step(side: str, case: Case) -> float:
    """cudnn.benchmark stays off: its choices are not kept on disk, and its trials take what memory is free."""
    return timing.seconds(step_for(side, case, initial_model(case.model, case.batch)))


if __name__ == "__main__":
    print("seconds:", _first_step(sys.argv[1], Case(*json.loads(sys.argv[2]))))
