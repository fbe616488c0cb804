"""Times the CPU kernels on 1, 2, 4, ... threads, beside a copy and torch. Prints Markdown."""

import functools
import statistics
import time

import numpy as np
import torch

import fused_xent
from common import THREADS, checker, label, named
from fused_xent.benchmark._contenders import Step, array_step
from fused_xent.benchmark._timing import time_call
from fused_xent.benchmark._workload import Workload

SHAPES = [(256, 1000), (16384, 100), (1048576, 10), (3, 1048576), (4096, 50257)]


def main() -> None:
    counts = [1 << power for power in range(THREADS.bit_length())]
    print("| | |", " | ".join(map(str, counts)), "|")
    print("| --- | --- |" + " --: |" * len(counts))
    for work in map(Workload, SHAPES):
        out = np.empty(work.shape, np.float32)
        source, target = map(torch.from_numpy, (work.arrays()[0], out))
        steps = {
            "copy": Step(functools.partial(target.copy_, source), None),
            "fused-xent, `out=`": array_step(work, out=out),
            "fused-xent": array_step(work),
            "torch": named()["torch"].make(work, "cpu"),
        }
        for name, step in steps.items():
            checker(work, step.read, name, slack=10)(step.call())
            times = []
            for count in counts:
                fused_xent.set_num_threads(count)
                torch.set_num_threads(count)
                time.sleep(0.05)  # This lets the previous contender's threads stop spinning.
                times.append(f"{1000 * statistics.median(time_call(step.call, 0.15)):.3g}")
            print(f"| {label(work.shape)} | {name} |", " | ".join(times), "|")


if __name__ == "__main__":
    main()
