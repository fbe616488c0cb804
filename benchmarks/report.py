"""Runs the suite, and writes its tables and plot to benchmarks/results, which git ignores.

Arguments go to pytest, so `report.py -k jax` renews only what that measures.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from common import THREADS
from fused_xent.benchmark._contenders import OURS
from fused_xent.benchmark._report import describe, digits, machine

HERE = Path(__file__).parent
RESULTS = HERE / "results"
PEERS = ["torch", "torch.compile", "optax", "scikit-learn", "SciPy"]
HUGE_PAGES = "torch, huge pages"
OTHER_PEERS = ["JAX", "peer", "TRL", "torch, chunked"]
Row = dict[str, dict[str, Any]]
Table = dict[str, Row]

# Beside the speed-up, a table may show these quotients of two columns.
RATIOS = {
    "shapes": [(OURS, "copy"), (HUGE_PAGES, OURS)],
    "copy": [("out=", "copy"), ("loss alone", "copy")],
    "layouts": [("as given", "row-major")],
    "corners": [("corner", "clean")],
    "threads": [("all threads", "one thread")],
    "torch": [(OURS, "array call")],
    "jax": [(OURS, "array call")],
    "shards": [("one rank", "whole")],
    "heads": [(OURS, "products")],
    "linear": [(OURS, "three products")],
}


def run_pytest(tables: dict[str, Table], arguments: list[str], **environment: str) -> int:
    """Adds to `tables` what passed, and returns pytest's exit status."""
    path = RESULTS / "last_run.json"
    path.write_text("")
    command = [sys.executable, "-m", "pytest", "-q", "-Wignore", f"--benchmark-json={path}"]
    done = subprocess.run([*command, *arguments], env=os.environ | environment, cwd=HERE)
    for entry in json.loads(path.read_text("utf-8") or "{}").get("benchmarks", []):
        cell = entry["extra_info"] | {"ms": 1000 * entry["stats"]["median"]}
        tables.setdefault(cell["table"], {}).setdefault(cell["row"], {})[cell["column"]] = cell
    return done.returncode


def markdown(rows: dict[str, dict[str, str]]) -> str:
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    lines = [["", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def shown(cell: dict[str, Any]) -> str:
    if "loss_error" in cell:
        return f"loss {cell['loss_error']:.0e}, gradient {cell['gradient_error']:.0e}"
    return digits(cell["ms"]) + (f" ({cell['peak_mib']:.0f} MiB)" if "peak_mib" in cell else "")


def ratio(row: Row, above: list[str], below: str) -> float:
    """The shortest time of `above`, over the time of `below`. NaN if either is missing."""
    found = [row[name]["ms"] for name in above if name in row]
    return float(min(found) / row[below]["ms"]) if found and below in row else math.nan


def bold(value: float) -> str:
    return f"**{value:.{1 if value >= 2 else 2}f}**"


def whole_table(name: str, table: Table) -> str:
    def cells(row: Row) -> dict[str, str]:
        ratios = {f"{a} / {b}": ratio(row, [a], b) for a, b in RATIOS.get(name, [])}
        ratios["speed-up"] = ratio(row, PEERS + OTHER_PEERS, OURS)
        return {column: shown(cell) for column, cell in row.items()} | {
            title: bold(value) for title, value in ratios.items() if not math.isnan(value)
        }

    return markdown({title: cells(row) for title, row in table.items()})


def plot(shapes: Table) -> None:
    rows = [row for row in shapes.values() if OURS in row and row[OURS]["mib"] > 4]
    classes = [row[OURS]["classes"] for row in rows]
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for color, name in enumerate([OURS, *PEERS, HUGE_PAGES]):
        width = 2.5 if name == OURS else 1.2
        style = {"marker": "o", "markersize": 4, "color": f"C{color}", "linewidth": width}
        if name != OURS:
            left.plot(classes, [ratio(row, [name], OURS) for row in rows], **style)
        right.plot(classes, [100 * ratio(row, ["copy"], name) for row in rows], label=name, **style)
    left.axhline(1, color="gray", linewidth=0.8)
    left.set(title="Speed-up of fused-xent over each peer", ylabel="times as fast")
    right.set(title="Share of a copy's bandwidth", ylabel="percent")
    for axes in left, right:
        axes.set(xscale="log", xlabel="classes", ylim=0)
        axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(RESULTS / "performance.png", dpi=110)


def main() -> int:
    RESULTS.mkdir(exist_ok=True)
    path, arguments = RESULTS / "results.json", sys.argv[1:]
    stored = json.loads(path.read_text("utf-8")) if path.exists() else {}
    setting = describe(machine(THREADS))
    tables = stored["tables"] if arguments and stored.get("setting") == setting else {}
    status = run_pytest(tables, arguments)
    if not arguments:  # These two settings hold for a whole process.
        status |= run_pytest(tables, ["test_peers.py"], THP_MEM_ALLOC_ENABLE="1")
        status |= run_pytest(tables, ["-k", "test_keras"], KERAS_BACKEND="torch")
    path.write_text(json.dumps({"setting": setting, "tables": tables}), "utf-8")
    sections = [f"## {name}\n\n{whole_table(name, table)}" for name, table in tables.items()]
    text = "\n\n".join([f"{setting}\n\nTimes are medians in milliseconds.", *sections])
    (RESULTS / "tables.md").write_text(text + "\n", "utf-8")
    if "shapes" in tables:
        plot(tables["shapes"])
    print(f"The results are in {RESULTS}")
    return status


if __name__ == "__main__":
    sys.exit(main())
