"""The machine and the outcomes as text, as JSON and as a plot."""

import importlib.metadata
import json
import math
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import cpuinfo
import psutil
from llvmlite.binding import get_host_cpu_name
from rich import box
from rich.table import Table

import fused_xent
from fused_xent import _backends
from fused_xent.benchmark._contenders import OURS
from fused_xent.benchmark._runner import Measured, NotTimed, Outcome
from fused_xent.benchmark._workload import Workload

_PACKAGES: Final = {"numpy", "numba", "scipy", "scikit-learn", "torch", "jax", "optax"}
_ON_A_GPU: Final = {"triton", "liger-kernel"}


def machine(threads: int, device: str = "cpu") -> dict[str, Any]:
    installed = {
        str(d.name).replace("_", "-"): d.version for d in importlib.metadata.distributions()
    }
    packages = _PACKAGES if device == "cpu" else _PACKAGES | _ON_A_GPU
    return {
        "cpu": f"{cpuinfo.get_cpu_info().get('brand_raw', 'CPU')} ({get_host_cpu_name()})",
        "threads": threads,
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
        "backend": _backends.present()[0],
        "instruction_set": _backends.instruction_set(),
        "versions": {OURS: fused_xent.__version__, "Python": platform.python_version()}
        | {name: installed[name] for name in sorted(packages & installed.keys())},
    }


def describe(facts: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    backend = f"; backend {facts['backend']}, instruction set {facts['instruction_set']}"
    return f"{_hardware(facts)}, {facts['system']}{'' if 'gpu' in facts else backend}\n{versions}"


def _hardware(facts: dict[str, Any]) -> str:
    threads = f"{facts['threads']} thread{'s' * (facts['threads'] > 1)}"
    return str(facts.get("gpu") or f"{facts['cpu']}, {threads}")


def settings(facts: dict[str, Any]) -> str:
    given = ({"under": facts["under"]} if facts["under"] else {}) | facts["options"]
    return ", ".join(f"{name}={value}" for name, value in given.items())


def shape_name(work: Workload) -> str:
    return f"{work.rows}x{work.classes}"


def _speed_up(outcome: Outcome, outcomes: Sequence[Outcome]) -> float | None:
    """How many times as fast as this contender ours is."""
    ours = next(o.result for o in outcomes if o.work == outcome.work and o.contender == OURS)
    if isinstance(ours, Measured) and isinstance(outcome.result, Measured):
        return outcome.result.seconds / ours.seconds
    return None


def digits(value: float) -> str:
    """At least three, without an exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def table(work: Workload, outcomes: Sequence[Outcome]) -> Table:
    shown = Table(f"{shape_name(work)} {work.dtype}", box=box.SIMPLE_HEAD, show_edge=False)
    for title in "ms", "spread", "our speed-up", "error", "peak MiB":
        shown.add_column(title, justify="right")
    for outcome in outcomes:
        if outcome.work == work and isinstance(result := outcome.result, Measured):
            speed_up = _speed_up(outcome, outcomes)
            shown.add_row(
                outcome.contender,
                digits(1000 * result.seconds),
                "one run" if result.spread is None else f"{result.spread:.0%}",
                "" if speed_up is None or outcome.contender == OURS else digits(speed_up),
                f"{'WRONG ' * outcome.is_our_fault()}{result.error:.0e}" if result.error else "0",
                f"{result.peak_bytes / 2**20:.0f}",
                style="bold" if outcome.contender == OURS else None,
            )
    return shown


def write_json(path: Path, facts: dict[str, Any], outcomes: Sequence[Outcome]) -> None:
    results, not_timed = [], []
    for outcome in outcomes:
        name, work, result = outcome
        entry = {"rows": work.rows, "classes": work.classes, "dtype": work.dtype, "contender": name}
        if isinstance(result, NotTimed):
            not_timed.append(entry | {"reason": result.reason})
        else:
            error = min(result.error, 1e308)  # JSON has no infinity.
            speed_up = _speed_up(outcome, outcomes)
            results.append(
                entry
                | result._asdict()
                | {"error": error, "bound": work.bound(), "speed_up": speed_up}
            )
    report = {"machine": facts | {"not_timed": not_timed}, "results": results}
    path.write_text(json.dumps(report, indent=2) + "\n", "utf-8")


def write_plot(path: Path, facts: dict[str, Any], outcomes: Sequence[Outcome]) -> None:
    from matplotlib.figure import Figure

    works = list(dict.fromkeys(outcome.work for outcome in outcomes))
    names = list(dict.fromkeys(o.contender for o in outcomes if isinstance(o.result, Measured)))
    columns = min(len(works), 4)
    rows = math.ceil(len(works) / columns)
    figure = Figure((2 + 3 * columns, 0.5 + rows * (1 + 0.3 * len(names))), layout="constrained")
    figure.suptitle(f"{_hardware(facts)}, {works[0].dtype}\n{settings(facts)}".strip(), wrap=True)
    for number, work in enumerate(works):
        results = {o.contender: o.result for o in outcomes if o.work == work}
        times = [getattr(results[name], "seconds", math.nan) * 1000 for name in names]
        axes = figure.add_subplot(rows, columns, number + 1, title=shape_name(work), xlabel="ms")
        colors = ["C0" if name.startswith(OURS) else "C7" for name in names]
        # On a logarithmic axis the length of a bar would mean nothing.
        axes.scatter(times, range(len(names)), color=colors)
        axes.set_xscale("log")
        axes.grid(axis="y", alpha=0.25)
        wrong = {o.contender for o in outcomes if o.work == work and o.is_our_fault()}
        for row, (name, time) in enumerate(zip(names, times, strict=True)):
            if not math.isnan(time):
                axes.text(time, row, f"  {digits(time)}{' WRONG' * (name in wrong)}", va="center")
        axes.set_yticks(range(len(names)), names if number % columns == 0 else [""] * len(names))
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.margins(x=0.4)
    figure.savefig(path)
