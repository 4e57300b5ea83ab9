"""Naming an implementation, and Lanewise entering by the same door as the others."""

import pickle
import sys

import numpy as np
import pytest

import lanewise as lw
from lanewise.cli.options import parse_fixed, parse_operator
from lanewise.formats import FORMATS
from lanewise.peers import Choice
from lanewise.peers.arrays import KINDS
from lanewise.peers.base import Call, NotCovered, NotInstalled


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("size=3,3", (3, 3)),
        ("size=3,", (3,)),
        ("size=global", "global"),
        ("padding=(0,1),(2,0)", ((0, 1), (2, 0))),
        ("saturate=True", True),
        ("saturate=false", False),
        ("min=-inf", -np.inf),
        ("max=6.5", 6.5),
        ("dtype=half", "float16"),
        ("arithmetic=ArmQ(4)", lw.ArmQ(4)),
        ("arithmetic=lw.ArmQ(fractional_bits=3)", lw.ArmQ(3)),
        ("size=__import__('os')", "__import__('os')"),
    ],
)
def test_fix_values(setting, value):
    assert parse_fixed([setting]) == {setting.partition("=")[0]: value}


@pytest.mark.parametrize(
    "settings", [["size"], ["=3"], ["size="], ["a=1", "a=2"], ["dtype=float8"]]
)
def test_bad_fix_is_refused(settings):
    with pytest.raises(ValueError, match="--fix"):
        parse_fixed(settings)


def test_unknown_operator_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"'relu'.*prelu"):
        parse_operator("relu")


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (Choice("pytorch"), "or a peer .numpy, torch"),
        (Choice("numpy", abi="lanewise"), "needs a C symbol"),
        (Choice(target="mips"), "mips"),
    ],
)
def test_bad_choice_is_refused(choice, message):
    with pytest.raises(ValueError, match=message):
        choice.load()


def test_missing_peer_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "lanewise.peers.libraries.cupy", raising=False)
    with pytest.raises(NotInstalled, match="pip install cupy-cuda"):
        Choice("cupy").load()


def test_choice_survives_pickling():
    choice = Choice("kernel.py:pool", fixed={"arithmetic": lw.ArmQ(4)}, threads=1)
    assert pickle.loads(pickle.dumps(choice)) == choice


@pytest.mark.parametrize("plans", [False, True])
def test_lanewise_writes_into_out_and_has_ways_that_agree(plans):
    ours = Choice(target="scalar", plans=plans).load()
    x, out = np.array([[1, -2], [3, -4]], np.float32), np.zeros(2, np.float32)
    ours(Call("reduce_max", (x,), {"axis": 0}, out))
    assert out.tolist() == [3, -2]
    assert [way.collect(way.run()) for way in ours.ways(Call("reduce_min", (x,)))] == [-4, -4]


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_tensors_keep_every_bit(format):
    torch = pytest.importorskip("torch")
    x = np.arange(128, dtype=np.uint8).view(format.dtype)
    x = (x.view(np.uint8) % 2).view(bool) if format.kind == "bool" else x
    if not hasattr(torch, format.name):
        with pytest.raises(NotCovered, match=format.name):
            KINDS["torch"].wrap(x)
        return
    back = KINDS["torch"].unwrap(KINDS["torch"].wrap(x[::-1]))
    assert (back.dtype, back.tobytes()) == (x.dtype, x[::-1].tobytes())
