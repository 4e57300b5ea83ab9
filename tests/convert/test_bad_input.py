"""A bad file or call gets one line that names the cause."""

import io
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors
from convert.models import entry, loaded, raw, saved, weights
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from platforms import needs


def written(save, x):
    save(file := io.BytesIO(), x)
    return file.getvalue()


GOOD = raw({"w": entry()}, bytes(8))
NPY = written(np.save, weights(4))
BAD_FILES = {
    "empty": ("truncated", b""),
    "cut in the header": ("truncated", GOOD[:20]),
    "cut in the data": ("truncated", GOOD[:-1]),
    "trailing bytes": ("inconsistent", GOOD + b"x"),
    "huge header": ("100 MB", (100_000_001).to_bytes(8, "little") + b"{}"),
    "not JSON": ("not valid JSON", raw(b'{"w": ')),
    "not UTF-8": ("not valid JSON", raw(b'{"\xff": 1}')),
    "deep": ("not valid JSON", raw(b'{"w":' + b"[" * 100_000)),
    "a list": ("JSON object", raw([])),
    "same name twice": ("'w' appears twice", raw(b'{"w": {}, "w": {}}')),
    "no fields": ("must have a dtype", raw({"w": {}})),
    "unknown type": ("unknown type 'F31'", raw({"w": entry(dtype="F31")}, bytes(8))),
    "wrong size": ("'w' is inconsistent", raw({"w": entry(shape=(3,))}, bytes(8))),
    "negative shape": ("shape", raw({"w": entry(shape=(-1, -2))}, bytes(8))),
    "overlap": ("overlaps", raw({"a": entry(), "b": entry(4, 12)}, bytes(12))),
    "gap": ("gap", raw({"a": entry(4, 12)}, bytes(12))),
    "metadata": ("__metadata__", raw({"__metadata__": {"epoch": 3}})),
    **{f"pickle {n}": ("pickle", pickle.dumps({"w": [1.0] * 9}, n)) for n in (2, 4)},
    "zip": ("pickle", written(np.savez, weights(2))),
    "lfs": ("git lfs pull", b"version https://git-lfs.example/spec/v1\noid sha256:00\n"),
    "web page": ("not a .safetensors", b"<!DOCTYPE html><title>Sign in</title>"),
    "npy cut in the header": ("truncated", NPY[:30]),
    "npy cut in the data": ("truncated", NPY[:-1]),
    "npy twice": ("inconsistent", NPY + NPY),
    "npy of objects": ("pickle", written(np.save, np.array([{}]))),
    "npy of raw bytes": ("V2", written(np.save, np.zeros(2, "V2"))),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(refused, name):
    cause, data = BAD_FILES[name]
    Path("in").write_bytes(data)
    refused(cause, "in")


def test_a_header_of_junk_is_refused_before_it_is_parsed(refused):
    Path("in").write_bytes(raw(b'{"w":[' + b"[]," * 15_000_000 + b"[]]}"))
    refused("over the limit of 2,500,000 values", "in")


def test_a_header_whose_length_looks_like_a_pickle_is_read(convert):
    Path("in").write_bytes(raw(json.dumps({"w": entry()}).encode().ljust(0x280), bytes(8)))
    assert convert("in", "out", "--to", "float16").status == 0


@needs.posix("named pipes in folders")
def test_a_pipe_is_no_input(refused):
    os.mkfifo("pipe")
    refused("not a regular file", "pipe")


def test_bad_calls(refused):
    source = saved({"w": weights(2)})
    Path("in.npy").write_bytes(NPY)
    refused("there is no file or folder absent", "absent")
    refused("cannot hold bfloat16", "in.npy", to="bfloat16")
    refused("cannot hold float8_e3m4", source, to="float8_e3m4")
    for name in "int16", "float8", "fp4":
        refused(f"{name!r} must be a float type: float64, float32, float16, bf", source, to=name)
    refused("nearest_even", source, "out", "--rounding", "nearest")
    refused("must end in .safetensors", source, "out.npy")
    refused("must end in .safetensors", source, "out.GGUF")
    refused("is named as a file", saved({"w": weights(2)}, "model/a.safetensors").parent, "x.gguf")
    refused("with llama.cpp's convert_hf_to_gguf.py", "model", "x.gguf", to="q4_k_m")
    refused("--imatrix is for a GGUF file", source, "out", "--imatrix", source)
    refused("no folder", source, "absent/out")


SEEDED = settings(
    max_examples=80,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 16)
    | st.integers()
    | st.floats()
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


def survives(convert, data):
    """Whether the file was converted. If not, it must have been refused properly."""
    Path("in").write_bytes(data)
    Path("out").unlink(missing_ok=True)
    ran = convert("in", "out", "--to", "float16", "--saturate", "--allow-underflow")
    if ran.status:
        assert (ran.status, ran.err.count("\n"), os.listdir()) == (2, 1, ["in"])
        assert ran.err.startswith("lanewise: in: ")
    return not ran.status


def assert_agrees_with_the_package(convert, data):
    converted = survives(convert, data)
    try:
        shapes = {name: tuple(t["shape"]) for name, t in safetensors.deserialize(data)}
    except safetensors.SafetensorError:
        shapes = None
    assert converted or shapes is None
    if converted:
        result = {name: shape for name, (_, shape, _) in loaded("out").items()}
        assert shapes in (None, result)


def header():
    return {"a": entry(0, 8), "b": entry(8, 16, (2, 2), "I16"), "__metadata__": {"k": "v"}}


@st.composite
def damaged(draw, data):
    at = draw(st.integers(0, len(data)))
    new = draw(st.binary(max_size=2) | st.text('0189-.e,:"[]{}()\\ ', max_size=2).map(str.encode))
    return data[:at] + new + data[at + draw(st.sampled_from([len(new), 0, len(data)])) :]


@pytest.mark.slow
@SEEDED
@given(st.sampled_from(list(header())), st.sampled_from([*entry(), None]), JSON)
def test_fuzzed_fields(convert, name, field, value):
    fields = header()
    fields[name] = fields[name] | {field: value} if field else value
    assert_agrees_with_the_package(convert, raw(fields, bytes(16)))


@SEEDED
@given(damaged(raw(header(), bytes(16))))
def test_fuzzed_bytes(convert, data):
    assert_agrees_with_the_package(convert, data)


@SEEDED
@given(damaged(NPY))
@pytest.mark.filterwarnings("ignore")
def test_fuzzed_npy(convert, data):
    if survives(convert, data):
        assert np.load("out").size == 4
