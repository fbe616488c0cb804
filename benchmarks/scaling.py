"""Times the CPU kernels on 1, 2, 4, ... threads, beside a copy and torch. Prints Markdown."""

import statistics
import time
import timeit
from collections.abc import Callable

import numpy as np
import torch

import fused_xent
from contenders import THREADS, ours, torch_step
from workloads import checker, label, workload

SHAPES = [(256, 1000), (16384, 100), (1048576, 10), (3, 1048576), (4096, 50257)]


def milliseconds(call: Callable[[], object]) -> float:
    time.sleep(0.05)  # This lets the previous contender's threads stop spinning.
    once = min(timeit.repeat(call, number=1, repeat=2))
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=3 + int(0.15 / once)))


def main() -> None:
    counts = [1 << power for power in range(THREADS.bit_length())]
    print("| | |", " | ".join(map(str, counts)), "|")
    print("| --- | --- |" + " --: |" * len(counts))
    for shape in SHAPES:
        logits, labels = workload(shape)
        out = np.empty_like(logits)
        losses = {
            "fused-xent, `out=`": ours(logits, labels, out=out),
            "fused-xent": ours(logits, labels),
            "torch": torch_step(logits, labels),
        }
        check = checker(logits, labels, tolerance=1e-3)
        for call in losses.values():
            check(call())
        source, target = torch.from_numpy(logits), torch.from_numpy(out)
        for name, call in {"copy": lambda a=source, b=target: b.copy_(a), **losses}.items():
            times = []
            for count in counts:
                fused_xent.set_num_threads(count)
                torch.set_num_threads(count)
                times.append(f"{milliseconds(call):.3g}")
            print(f"| {label(shape)} | {name} |", " | ".join(times), "|")


if __name__ == "__main__":
    main()
