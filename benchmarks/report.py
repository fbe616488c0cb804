"""Runs the benchmarks, and rewrites the tables and the plot of docs/performance.md.

Arguments go to pytest, so `report.py -k jax` renews only the tables that it measures.
"""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

import fused_xent
from fused_xent import _backends

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/performance.md"
OURS = "fused-xent"
PEERS = ["torch", "torch.compile", "optax", "scikit-learn", "SciPy"]
Cell = dict[str, Any]
Row = dict[str, Cell]
Table = dict[str, Row]


def run_pytest(arguments: list[str], **environment: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-Wignore",
            f"--benchmark-json={path}",
            *arguments,
        ]
        subprocess.run(command, env=os.environ | environment, cwd=HERE, check=True)
        return json.loads(path.read_text())


def collect(*runs: Any) -> dict[str, Table]:
    tables: dict[str, Table] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        for entry in run["benchmarks"]:
            cell = entry["extra_info"] | {"ms": 1000 * entry["stats"]["median"]}
            tables[cell["table"]][cell["row"]][cell["column"]] = cell
    return tables


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def markdown(rows: dict[str, dict[str, str]]) -> str:
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    columns.sort(key=lambda name: any(row.get(name, "").startswith("**") for row in rows.values()))
    lines = [["", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def times(row: Row, memory: bool = False, only: list[str] | None = None) -> dict[str, str]:
    return {
        name: number(cell["ms"])
        + (f" ({cell['peak_mib']:.0f} MiB)" if memory and "peak_mib" in cell else "")
        for name, cell in row.items()
        if only is None or name in only
    }


def ratio(row: Row, above: list[str], below: str) -> float:
    """The shortest time of `above`, over the time of `below`. NaN if either is missing."""
    found = [row[name]["ms"] for name in above if name in row]
    return float(min(found) / row[below]["ms"]) if found and below in row else float("nan")


def render(table: Table, ratios: dict[str, tuple[list[str], str]], **shown: Any) -> str:
    def cells(row: Row) -> dict[str, str]:
        found = {title: ratio(row, *pair) for title, pair in ratios.items()}
        return times(row, **shown) | {
            title: f"**{value:.2f}**" for title, value in found.items() if value == value
        }

    return markdown({name: cells(row) for name, row in table.items()})


def relative_to_first(table: Table) -> str:
    first = next(iter(table.values()))["time"]["ms"]
    return markdown(
        {
            name: times(row, memory=True) | {"ratio": f"**{row['time']['ms'] / first:.2f}**"}
            for name, row in table.items()
        }
    )


def sections(tables: dict[str, Table]) -> dict[str, str]:
    speed_up = {"speed-up": (PEERS, OURS)}
    beside_peers = [OURS, *PEERS, "torch, huge pages"]
    ratios = {
        "kinds": speed_up,
        "cached": {},
        "copy": {"out= / copy": (["out="], "copy"), "loss alone / copy": (["loss alone"], "copy")},
        "layouts": {"ratio": (["as given"], "row-major")},
        "corners": {"ratio": (["corner"], "clean")},
        "threads": {"ratio": (["all threads"], "one thread")},
        "torch": {
            "over torch": (["torch"], OURS),
            "over torch.compile": (["torch.compile"], OURS),
            "array calls": ([OURS], "array call"),
        },
        "small": {"out= / plain": (["out="], "plain"), "focal / plain": (["focal_gamma"], "plain")},
        "shards": {"ratio": (["one rank"], "whole")},
        "calls": speed_up,
        "divergence": {"speed-up": (["torch", "torch.compile", "JAX"], OURS)},
        "heads": {"over the products": ([OURS], "products"), "over TRL": (["TRL"], OURS)},
        "patch": speed_up,
        "lazy": speed_up,
        "beyond": speed_up,
        "jax": speed_up,
        "trainers": {"speed-up": (["peer"], OURS)},
        "linear": {"over the products": ([OURS], "three products")},
    }
    found = {
        name: render(tables[name], ratios[name], memory=name != "kinds")
        for name in ratios
        if name in tables
    }
    found |= {
        name: relative_to_first(tables[name])
        for name in ("options", "growth", "distilgpt2")
        if name in tables
    }
    if shapes := tables.get("shapes"):
        found["shapes"] = render(
            shapes, speed_up | {"over huge pages": (["torch, huge pages"], OURS)}, only=beside_peers
        )
        found["backends"] = render(
            shapes,
            {"copy / cpp": (["copy"], OURS), "fastest peer / numba": (PEERS, "numba")},
            only=["copy", "numba", "numpy"],
        )
        found["memory"] = markdown(
            {
                name: {"logits": f"{row[OURS]['mib']:.0f}"}
                | {
                    column: f"{cell['peak_mib']:.0f}"
                    for column, cell in row.items()
                    if "peak_mib" in cell
                }
                for name, row in shapes.items()
                if "peak_mib" in row[OURS]
            }
        )
    for title in {"accuracy", "near"} & tables.keys():
        found[title] = markdown(
            {
                name: {kind: f"{row['time'][f'{kind}_error']:.1e}" for kind in ("loss", "gradient")}
                for name, row in tables[title].items()
            }
        )
    return found


def plot(shapes: Table) -> None:
    rows = [row for row in shapes.values() if row[OURS]["mib"] > 4]
    classes = [row[OURS]["classes"] for row in rows]
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for color, name in enumerate([OURS, *PEERS, "torch, huge pages"]):
        style = {
            "marker": "o",
            "markersize": 4,
            "color": f"C{color}",
            "linewidth": 2.5 if name == OURS else 1.2,
        }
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
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


def setting(run: Any) -> str:
    cpu = run["machine_info"]["cpu"]
    names = {"numpy", "numba", "torch", "jax", "optax", "scikit-learn", "scipy", "transformers"}
    versions = sorted(
        f"{d.name} {d.version}" for d in importlib.metadata.distributions() if d.name in names
    )
    return (
        f"{cpu['brand_raw']} (family {cpu.get('family')}, model {cpu.get('model')}), "
        f"{fused_xent.get_num_threads()} threads, {_backends.instruction_set()}.\n"
        f"Python {run['machine_info']['python_version']}, {', '.join(versions)}."
    )


def main() -> None:
    runs = [run_pytest(sys.argv[1:] or ["."])]
    if "shapes" in collect(*runs):
        chosen = "huge" if "kinds" in collect(*runs) else "huge and test_shape"
        runs.append(run_pytest(["test_peers.py", "-k", chosen], THP_MEM_ALLOC_ENABLE="1"))
        plot(collect(*runs)["shapes"])
    page, found = PAGE.read_text(), sections(collect(*runs))
    hardware = setting(runs[0]).splitlines()[0]
    if not sys.argv[1:]:
        found["setting"] = setting(runs[0])
    elif f"<!-- setting -->\n{hardware}" not in page:
        found = {name: f"{table}\n\nMeasured on {hardware}" for name, table in found.items()}
    for name, text in found.items():
        page = re.sub(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\n\g<2>", page)
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
