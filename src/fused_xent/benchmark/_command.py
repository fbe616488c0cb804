"""The command line."""

import argparse
import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import psutil
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

import fused_xent
from fused_xent._backends.protocol import LOSS_TYPES
from fused_xent._spec import checks
from fused_xent._spec.cross_entropy import RANGES, CrossEntropy
from fused_xent.benchmark import _report, _runner
from fused_xent.benchmark._contenders import Contender, contenders
from fused_xent.benchmark._runner import Measured, NotTimed, Outcome
from fused_xent.benchmark._workload import Workload

_GRID: Final = [(32, 10), (16384, 100), (192, 50257)]
_LEGEND: Final = (
    "Times are medians of a loss with its gradient, and the spread is the interquartile range. "
    "The error is that of the worst row's gradient or of the loss, relative to the float64 "
    "reference, and beyond the rounding to a half type."
)


def _shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,18})[x\N{MULTIPLICATION SIGN}](\d{1,18})", text.lower())
    if not match or not int(match[1]) or not int(match[2]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no shape: give two positive numbers, as in 4096x32000"
        )
    return int(match[1]), int(match[2])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m fused_xent.benchmark",
        description="Check and time the loss and its gradient, beside each peer that is installed.",
        epilog="The exit status is 1 if fused-xent gives a wrong result or none.",
    )
    add = parser.add_argument
    add("shapes", nargs="*", type=_shape, metavar="ROWSxCLASSES", help="default: a small grid")
    add(
        "--dtype",
        choices=[dtype.name for dtype in LOSS_TYPES],
        default="float32",
        help="of the logits",
    )
    add("--under", choices=["torch", "jax"], help="time our adapter against this framework")
    add(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="cuda implies an adapter: torch's by default",
    )
    add("--threads", type=int, default=fused_xent.get_num_threads(), help="default: %(default)s")
    add(
        "--limit",
        type=float,
        default=60,
        metavar="SECONDS",
        help="for a contender to start, be checked and be timed on one shape; default: %(default)s",
    )
    add("--json", type=Path, metavar="FILE", help="write the results here")
    add("--plot", type=Path, metavar="FILE", help="draw the times here, as .png, .svg or .pdf")
    add = parser.add_argument_group("options of the loss").add_argument
    for name in RANGES:
        add(
            f"--{name.replace('_', '-')}",
            type=float,
            default=getattr(CrossEntropy, name),
            metavar="X",
            help=f"{RANGES[name].wording.partition(' (')[0]}; default: %(default)s",
        )
    add("--weight", action="store_true", help="class weights from 0.5 to 2")
    add("--ignored", type=float, default=0, metavar="SHARE", help="of the rows, by ignore_index")
    add("--probabilities", action="store_true", help="probability targets in place of labels")
    return parser


def _workloads(given: argparse.Namespace) -> list[Workload]:
    loss = CrossEntropy(**{name: getattr(given, name) for name in RANGES})
    checks.check_number("--ignored", given.ignored, checks.Range(0, 0.999, "from 0 to 0.999"))
    if given.probabilities:
        loss.check_probability_targets()
        if given.ignored:
            raise ValueError("--ignored needs labels, got --probabilities")
    return [
        Workload(shape, given.dtype, loss, given.weight, given.probabilities, given.ignored)
        for shape in dict.fromkeys(given.shapes or _GRID)
    ]


def _check_outputs(given: argparse.Namespace) -> None:
    for path in filter(None, (given.json, given.plot)):
        if (
            path.is_dir()
            or not path.parent.is_dir()
            or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise ValueError(f"cannot write {path}: it must be a file in a writable folder")
    if given.json and given.plot and given.json.resolve() == given.plot.resolve():
        raise ValueError(f"--json and --plot must be different files, got {given.plot} twice")
    if given.plot and given.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {given.plot}")
    if given.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib, which is not installed")


def _find_gpu(under: str) -> tuple[str, int]:
    """Its name and its bytes of memory."""
    if under == "torch":
        import torch

        if not torch.cuda.is_available():
            raise ValueError("--device cuda: torch finds no GPU")
        properties = torch.cuda.get_device_properties()
        return properties.name, properties.total_memory
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers need that memory.
    import jax

    try:
        device = jax.devices("cuda")[0]
    except RuntimeError:
        raise ValueError("--device cuda: JAX finds no GPU") from None
    return device.device_kind, device.memory_stats()["bytes_limit"]


def _check_memory(works: Sequence[Workload], place: str, available: int) -> None:
    for work in works:
        # The reference takes a few rows at 160 bytes a logit, and a label takes some 24.
        arrays = (3 if work.has_probabilities else 2) * work.nbytes
        needed = arrays + 160 * min(work.rows, 3) * work.classes + 24 * work.rows
        if needed > available:
            raise ValueError(
                f"{_report.shape_name(work)} in {work.dtype} does not fit: it needs "
                f"{needed / 2**30:,.1f} GiB of {place}, and {available / 2**30:.1f} are at hand"
            )


def _prepare(given: argparse.Namespace) -> tuple[list[Workload], list[Contender], dict[str, Any]]:
    """Everything that can be refused is refused here, before the first timing."""
    works = _workloads(given)
    _check_outputs(given)
    _check_memory(works, "memory", psutil.virtual_memory().available)
    checks.check_number("--limit", given.limit, checks.Range(1e-3, 1e6, "from 0.001 to 1e6"))
    fused_xent.set_num_threads(given.threads)
    under = given.under or (None if given.device == "cpu" else "torch")
    field, facts = contenders(under, given.device), dict[str, Any]()
    if package := field[0].missing_package():
        raise ValueError(f"timing under {under} needs {package}, which is not installed")
    if under and given.device != "cpu":
        facts["gpu"], memory = _find_gpu(under)
        _check_memory(works, "GPU memory", memory)
    options = works[0].loss.turned_on()
    options |= {
        name: x for name in ("weight", "ignored", "probabilities") if (x := vars(given)[name])
    }
    facts |= _report.machine(given.threads, given.device)
    facts |= {"under": under, "device": given.device, "options": options}
    facts["absent"] = [contender.name for contender in field if contender.missing_package()]
    return works, [contender for contender in field if not contender.missing_package()], facts


def _run(given: argparse.Namespace, works: list[Workload], field: list[Contender]) -> list[Outcome]:
    console, outcomes = Console(stderr=True, highlight=False), list[Outcome]()
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    # It redraws only between timings, from which it would otherwise take a core.
    progress = Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )
    task = progress.add_task("", total=len(field) * len(works))
    with progress:
        for number, contender in enumerate(field, 1):
            progress.update(task, description=contender.name, refresh=True)
            if not console.is_terminal:
                console.print(f"Timing {contender.name} ({number} of {len(field)})")
            for outcome in _runner.run(contender, works, given.device, given.threads, given.limit):
                outcomes.append(outcome)
                progress.update(task, advance=1, refresh=True)
    return outcomes


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_intermixed_args(arguments)
    try:
        works, field, facts = _prepare(given)
    except (ValueError, OSError, ImportError) as error:
        parser.exit(2, f"error: {error}\n")
    # A narrow terminal may wrap the lines. The table must not cut its numbers.
    console = Console(highlight=False, markup=False, width=max(80, Console().width))
    console.print(_report.describe(facts))
    if facts["absent"]:
        console.print(f"Not installed: {', '.join(facts['absent'])}")
    if settings := _report.settings(facts):
        console.print(settings)
    outcomes = _run(given, works, field)
    if given.json:
        _report.write_json(given.json, facts, outcomes)
    if given.plot and any(isinstance(outcome.result, Measured) for outcome in outcomes):
        _report.write_plot(given.plot, facts, outcomes)
    for work in works:
        console.line()
        console.print(_report.table(work, outcomes))
        for name, of_work, result in outcomes:
            if of_work == work and isinstance(result, NotTimed):
                console.print(
                    f" {name} {'failed' if result.is_failure else 'not timed'}: {result.reason}"
                )
    console.print(f"\n{_LEGEND}")
    faults = [o for o in outcomes if o.is_our_fault()]
    for name, work, _ in faults:
        console.print(f"error: {name} gave a wrong result or none on {_report.shape_name(work)}")
    return 1 if faults else 0
