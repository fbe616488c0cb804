"""The benchmark command. Nothing here depends on how long a call takes."""

import json
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest

import fused_xent
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.benchmark import _command, _runner, _timing
from fused_xent.benchmark._contenders import Contender, Step, array_step, contenders
from fused_xent.benchmark._workload import Workload
from support import FLOAT_TYPES


def wrong_in_the_last_row(work, device):
    loss, grad = array_step(work).call()
    grad[-1] *= 1.001
    return Step(lambda: (loss, grad))


def stuck_on_two_rows(work, device):
    while work.rows == 2:
        pass
    return array_step(work)


def crashing(work, device):
    os._exit(1)


def only(monkeypatch, *field):
    monkeypatch.setattr(_command, "contenders", lambda *_: list(field))


def test_the_whole_command_writes_only_what_it_is_asked_to(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['torch', 'optax', 'numba']))"
    )
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    arguments = "40x7 --threads 1 --z-loss 0.01 --json a.json --plot a.png".split()  # noqa: SIM905
    done = subprocess.run(
        [sys.executable, "-m", "fused_xent.benchmark", *arguments],
        cwd=tmp_path / "work",
        env=os.environ | {"PYTHONPATH": paths, "TMPDIR": str(tmp_path / "work")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(tmp_path / "work")) == ["a.json", "a.png"]
    assert "Not installed: optax, torch, torch.compile" in done.stdout
    assert "SciPy not timed: takes no z_loss" in done.stdout
    report = json.loads((tmp_path / "work/a.json").read_text())
    assert report["machine"]["threads"] == 1
    assert report["machine"]["options"] == {"z_loss": 0.01}
    assert {"fused-xent", "copy"} <= {result["contender"] for result in report["results"]}
    for result in report["results"]:
        assert (result["rows"], result["classes"]) == (40, 7)
        assert result["seconds"] > 0
        assert result["error"] < 1e-5


@pytest.mark.parametrize(
    ("name", "make", "status"),
    [
        ("fused-xent numba", wrong_in_the_last_row, 1),
        ("fused-xent numba", crashing, 1),
        ("peer", wrong_in_the_last_row, 0),
    ],
)
def test_only_our_own_faults_fail_the_command(monkeypatch, capsys, name, make, status):
    only(monkeypatch, contenders()[0], Contender(name, make))
    assert _command.main(["1200x1000"]) == status
    assert ("gave a wrong result or none on 1200x1000" in capsys.readouterr().out) == bool(status)


def test_only_the_plot_needs_matplotlib(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    only(monkeypatch, contenders()[0])
    assert _command.main(["4x3"]) == 0
    with pytest.raises(SystemExit, match="2"):
        _command.main(["4x3", "--plot", str(tmp_path / "a.png")])
    assert "--plot needs matplotlib" in capsys.readouterr().err


def test_a_slow_contender_is_stopped_and_goes_on_with_the_next_shape(monkeypatch):
    is_in_time = iter([False, True])
    monkeypatch.setattr(type(multiprocessing.Pipe()[0]), "poll", lambda *_: next(is_in_time))
    works = [Workload((2, 5)), Workload((3, 5))]
    first, second = _runner.run(Contender("peer", stuck_on_two_rows), works, "cpu", 1, 6)
    assert first.result == _runner.NotTimed("stopped after 6 s")
    assert second.result.error < 1e-5
    assert not first._replace(contender="fused-xent numpy").is_our_fault()
    assert first._replace(contender="fused-xent").is_our_fault()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("4096", "'4096' is no shape"),
        ("0x10", "'0x10' is no shape"),
        ("1000000000x1000000", "does not fit"),
        ("--threads 0", "threads must be from 1"),
        ("--temperature 0", "temperature must be finite and > 0"),
        ("--probabilities --focal-gamma 2", "focal_gamma needs targets that are labels"),
        ("--json absent/a.json", "cannot write"),
        ("--json a.png --plot a.png", "must be different files"),
        ("--plot a.txt", "must end in .png"),
    ],
)
def test_bad_arguments_are_refused_before_any_timing(monkeypatch, capsys, arguments, message):
    monkeypatch.delattr(_runner, "run")
    with pytest.raises(SystemExit, match="2"):
        _command.main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        {"ignored": 0.3, "has_weight": True, "loss": CrossEntropy(focal_gamma=2, temperature=0.05)},
        {
            "loss": CrossEntropy(label_smoothing=0.1, z_loss=0.01, softcap=5),
            "axis": 1,
            "order": "F",
        },
        {"has_probabilities": True},
    ],
)
def test_right_results_are_within_the_bound_and_wrong_ones_are_not(dtype, settings):
    work = Workload((3000, 2, 3), dtype.name, **settings)
    loss, grad = array_step(work).call()
    assert max(work.errors(loss, grad)) <= work.bound()
    assert work.errors(loss * 1.001, grad).loss > work.bound()
    assert work.errors(loss, grad * 1.02).worst_row > work.bound()
    grad[5, 1, 1] = np.nan
    assert work.errors(loss, grad).worst_row == np.inf


def test_an_overflow_of_the_type_is_no_error():
    work = Workload((1, 10), "float16", CrossEntropy(temperature=1e-5))
    loss, grad = array_step(work).call()
    assert np.isinf(grad).any()
    assert max(work.errors(loss, grad)) <= work.bound()


def test_repeated_rows_have_the_reference_of_all_rows():
    work = Workload((11, 300_000), ignored=0.4, has_weight=True)
    result = fused_xent.fused_softmax_xent(*work.arrays(), **work.options())
    assert max(work.errors(*result)) < 1e-5


def test_the_peak_includes_memory_that_the_call_frees_again():
    peak = _timing.resident_peak(lambda: np.sin(np.ones(1 << 24)).sum())
    assert 0.9 < peak / (2 << 27) < 1.1
