"""`check`, `bench` and `export` of a fused function."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from export.linked import tool
from fuse.camera import centred, enhanced, exposure, frame, softplus
from fuse.programs import define
from ops.judge import DEFAULT_TARGET, assert_same

import lanewise as lw
from lanewise.cli import main
from lanewise.export import export
from lanewise.kernels import ufuncs
from lanewise.peers.base import Call
from lanewise.testing.fused import expected_of

FILE = Path(__file__).with_name("camera.py")


def status(command, name, *options):
    with pytest.raises(SystemExit) as exit:
        main([command, f"{FILE}:{name}", *map(str, options)])
    return exit.value.code


def exported(name, folder, *options):
    assert status("export", name, "--target", *DEFAULT_TARGET, "-o", folder, *options) == 0
    subprocess.run([tool("cc"), "-shared", "lanewise.o", "-o", "lib.so"], check=True, cwd=folder)
    return getattr(ctypes.CDLL(str(folder / "lib.so")), f"lanewise_{name}")


@pytest.mark.slow
def test_check(capsys):
    options = "--target", *DEFAULT_TARGET, "--dtype", "float32", "--seed", 1
    assert status("check", "softplus", *options) == 0
    assert status("check", "frame", *options, "--fix", "gain=2.0", "--only", "shapes") == 0
    assert status("check", "enhanced", *options, "--only", "shapes") == 0
    assert "pass" in capsys.readouterr().out


def test_the_answer_does_not_follow_a_wrong_kernel(monkeypatch):
    x = np.linspace(-2, 2, 3, dtype="float16")
    monkeypatch.setitem(ufuncs._ON_FLOATS, "subtract", lambda a, b: b - a)
    expected = expected_of(softplus, Call("softplus", (x,), {"sharpness": 1.5}))
    assert expected.missed(softplus(x, 1.5)).all()


@pytest.mark.slow
def test_bench(capsys):
    quickly = "--min-time", 0, "--repetitions", 2
    assert status("bench", "softplus", "--shape", 1031, "--vs", "unfused", *quickly) == 0
    assert "softplus/float32/1031/sharpness=1.5" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["numpy", "numba", "numexpr", "jax"])
def test_the_peers_pass_the_fused_rows(peer, capsys):
    pytest.importorskip(peer)
    rows = (
        ["--filter", "camera", "--shape", "64x70"]
        if peer == "numpy"
        else ["--filter", "65536/affine"]
    )
    with pytest.raises(SystemExit) as exit:
        main(["bench", "fuse", *rows, "--vs", peer, "--min-time", "0", "--repetitions", "2"])
    assert exit.value.code == 0
    out = capsys.readouterr().out
    assert "Geometric mean over" in out
    assert re.search(rf"First calls.*\n- fuse/.*: lanewise [\d.]+ .?s, {peer} [\d.]+ .?s", out)


def test_an_elementwise_export_takes_its_length_and_numbers(tmp_path):
    function, x = exported("softplus", tmp_path), exposure(77)[1]
    y, is_high = np.empty_like(x), np.empty(77, bool)
    arguments = x.ctypes, y.ctypes, is_high.ctypes, ctypes.c_int64(77), ctypes.c_double(0.3)
    assert function(*arguments) == 0
    assert_same(softplus(x, 0.3), (y, is_high))


@pytest.mark.slow
def test_any_other_export_needs_a_shape(tmp_path, capsys):
    assert status("export", "centred", "--target", *DEFAULT_TARGET, "-o", tmp_path) == 2
    assert "--shape" in capsys.readouterr().err

    function = exported("frame", tmp_path, "--shape", "201,300", "--fix", "gain=1.5")
    (photons, dark), y = exposure((201, 300)), np.zeros((100, 150), "uint16")
    size = re.search(r"workspace has\W+(\d+)", (tmp_path / "lanewise.h").read_text())[1]
    workspace = np.empty(int(size), "uint8")
    arguments = photons.ctypes, dark.ctypes, y.ctypes, workspace.ctypes, ctypes.c_uint64(2**63 + 1)
    photons[200, 7] = -100
    assert function(*arguments) == 1 and not y.any()
    photons[200, 7] = 1
    assert function(*arguments) == 0
    assert_same(frame(photons, dark, 1.5, 2**63 + 1), y)

    function = exported("centred", tmp_path / "small", "--fix", "shape=3,70")
    x, y, workspace = dark[:3, :70].copy(), np.empty((3, 70), "float32"), np.empty(4096, "uint8")
    assert function(x.ctypes, y.ctypes, workspace.ctypes) == 0
    assert_same(centred(x), y)


def test_an_export_cannot_keep_unseeded_noise(tmp_path, capsys):
    source = tmp_path / "unseeded.py"
    source.write_text("import lanewise as lw\n@lw.fuse\ndef noisy(x): return lw.normal(x)\n")
    with pytest.raises(SystemExit, match="2"):
        main(["export", f"{source}:noisy", "--target", *DEFAULT_TARGET, "-o", str(tmp_path)])
    assert "same noise for ever" in capsys.readouterr().err


@pytest.mark.slow
def test_an_export_of_views_writes_and_tables(tmp_path):
    function, x = exported("enhanced", tmp_path, "--shape", "300,401"), exposure((300, 401))[1]
    size = re.search(r"workspace has\W+(\d+)", (tmp_path / "lanewise.h").read_text())[1]
    y, workspace = np.empty((300, 802), "float32"), np.empty(int(size), "uint8")
    assert function(x.ctypes, y.ctypes, workspace.ctypes) == 0
    assert_same(enhanced(x), y)


@pytest.mark.parametrize(
    "body", ["x / len(x)", "x[:5000]", "x[::-1]", "x + np.arange(4100)", "x[(x > 0) * 1]"]
)
def test_an_export_that_depends_on_the_length_needs_a_shape(body):
    function = lw.fuse(define(f"def program(x): return {body}"))
    with pytest.raises(ValueError, match="--shape"):
        export([function], "scalar")


def test_an_exported_result_is_row_major(tmp_path):
    function = lw.fuse(define("def program(x): return x.T * 2"))
    (tmp_path / "k.o").write_bytes(export([function], "scalar", shape=(2, 3)).object)
    subprocess.run([tool("cc"), "-shared", "k.o", "-o", "k.so"], check=True, cwd=tmp_path)
    x, y = np.arange(6, dtype="float32").reshape(2, 3), np.empty((3, 2), "float32")
    assert ctypes.CDLL(str(tmp_path / "k.so")).lanewise_program(x.ctypes, y.ctypes) == 0
    assert (y == x.T * 2).all()
