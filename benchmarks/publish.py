"""Puts a choice of report.py's results into docs/performance.md."""

import json
import re
import shutil

from common import label
from fused_xent.benchmark._contenders import OURS
from fused_xent.benchmark._report import digits
from report import HUGE_PAGES, OTHER_PEERS, PEERS, RESULTS, Table, bold, markdown, ratio, shown

PAGE = RESULTS.parents[1] / "docs/performance.md"
SHAPES = [(1048576, 3), (262144, 10), (16384, 100), (256, 1000), (8192, 1000)]
SHAPES += [(1024, 50257), (512, 128256)]
WIDE, TINY = label((1024, 50257)), label((32, 10))
# Each pick is a title, a table and a row.
LEADS = [
    (f"torch, {label((1000, 1000))}", "torch", label((1000, 1000))),
    (f"torch, {WIDE}", "torch", WIDE),
    (f"JAX, {label((100, 100))}", "jax", label((100, 100))),
    (f"JAX, {label((300000, 4))}", "jax", label((300000, 4))),
    (f"JAX, {WIDE}", "jax", WIDE),
    (f"Keras on JAX, {label((1024, 30000))}", "keras", f"{label((1024, 30000))}, jax"),
    (f"Keras on torch, {label((1024, 30000))}", "keras", f"{label((1024, 30000))}, torch"),
    (f"KL divergence, {label((512, 50257))}", "divergence", "KL(teacher, student)"),
    (f"Jensen-Shannon, {label((512, 50257))}", "divergence", "Jensen-Shannon"),
    (f"torch's linear form, {label((2048, 768, 50257))}", "linear", "2048 tokens, float32"),
    ("`linear_divergence`, the same size", "heads", "Jensen-Shannon, 2048 tokens"),
    (f"`patch`, distilgpt2 on {label((8, 256))} tokens", "distilgpt2", f"{label((8, 256))} tokens"),
    ("`patch`, a thin Llama with 100000 classes", "patch", "Llama"),
    ("Lazy logits, DPO at hidden size 768", "lazy", "DPO, 768"),
    ("`SoftmaxRegression`, 100 classes", "trainers", "LogisticRegression"),
    (f"XGBoost's objective, {label((1000000, 10))}", "trainers", "XGBoost"),
]
LOSSES = [
    (f"torch, {label((16, 10))}", "torch", label((16, 10))),
    (f"`torch.func.grad`, {TINY}", "beyond", f"{TINY}, func.grad"),
    (f"Row weights that require grad, {TINY}", "beyond", f"{TINY}, row weights"),
    (f"Targets that require grad, {label((256, 1000))}", "beyond", "1000, soft targets"),
    (f"Keras on torch, {TINY}", "keras", f"{TINY}, torch"),
    (f"30 linear forms of {label((16, 256, 16000))}", "calls", "plain"),
    (f"JAX's linear form, {label((4096, 512, 50257))}", "jax linear", "float32"),
    ("Lazy logits used twice, hidden size 768", "lazy", "own loss and accuracy, 768"),
    ("Lazy logits under Trainer's `label_smoothing_factor`", "lazy", "label_smoothing_factor, 768"),
]


def beside_the_fastest_peer(tables: dict[str, Table], picks: list[tuple[str, str, str]]) -> str:
    rows = {}
    for title, table, part in picks:
        row = tables[table].get(part) or next(r for k, r in tables[table].items() if part in k)
        ours = OURS if OURS in row else "patch"
        peers = [name for name in [*PEERS, *OTHER_PEERS, "stock"] if name in row]
        peer = min(peers, key=lambda name: row[name]["ms"])
        rows[title] = {
            OURS: shown(row[ours]),
            "fastest peer": shown(row[peer]) + ("" if peer in ("peer", "stock") else f", {peer}"),
            "speed-up": bold(ratio(row, [peer], ours)),
        }
    return markdown(rows)


def shapes(tables: dict[str, Table]) -> str:
    rows = {name: tables["shapes"][name] for name in map(label, SHAPES)}
    rows |= {f"{WIDE}, {kind}": tables["kinds"][kind] for kind in ("bfloat16", "float64")}
    columns = OURS, "copy", f"{OURS} numba", "torch", HUGE_PAGES, *PEERS[1:]
    return markdown(
        {
            title: {c.removeprefix(f"{OURS} "): digits(row[c]["ms"]) for c in columns if c in row}
            | {"speed-up": bold(ratio(row, PEERS, OURS))}
            for title, row in rows.items()
        }
    )


def accuracy(tables: dict[str, Table]) -> str:
    near = {
        name: tables["near"].get(f"KL(teacher, student), {name}") for name in tables["accuracy"]
    }
    titles = {"distilgpt2": tables["accuracy"], "KL near the teacher": near}
    return markdown(
        {
            title: {name: shown(row["time"]) for name, row in table.items() if row}
            for title, table in titles.items()
        }
    )


def main() -> None:
    if not (path := RESULTS / "results.json").exists():
        raise SystemExit("There are no results yet: run benchmarks/report.py first.")
    stored = json.loads(path.read_text("utf-8"))
    tables, page = stored["tables"], PAGE.read_text("utf-8")
    sections = {
        "setting": stored["setting"].replace("\n", ".\n") + ".",
        "shapes": shapes(tables),
        "leads": beside_the_fastest_peer(tables, LEADS),
        "losses": beside_the_fastest_peer(tables, LOSSES),
        "accuracy": accuracy(tables),
    }
    for name, text in sections.items():
        page = re.sub(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\n\g<2>", page)
    PAGE.write_text(page, "utf-8")
    shutil.copy(RESULTS / "performance.png", PAGE.parent)


if __name__ == "__main__":
    main()
