"""llama.cpp's ggml on one thread, called in the library that is installed with `llama-quantize`."""

from __future__ import annotations

import ctypes
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lanewise.peers import Choice
from lanewise.peers.arguments import DequantizeArguments, QuantizeArguments
from lanewise.peers.base import NotInstalled, Prepared
from lanewise.peers.library import Peer, Ways, lacks, offers
from lanewise.schemes import GgufScheme

_TYPES = {"q4_0": 2, "q5_0": 6, "q5_1": 7, "q8_0": 8, "q4_k": 12, "q5_k": 13, "q6_k": 14}
_LIBRARIES = "libggml-base.so", "libggml-base.dylib", "ggml-base.dll"


class GgmlPeer(Peer):
    name = "ggml"
    takes_gguf = True

    def __init__(self, choice: Choice) -> None:
        self._library = ctypes.CDLL(str(_library_path()))
        self._library.ggml_version.restype = ctypes.c_char_p
        self.version = self._library.ggml_version().decode()

    @offers(QuantizeArguments)
    def quantize(self, call: QuantizeArguments) -> Ways:
        scheme = call.scheme
        assert isinstance(scheme, GgufScheme)
        lacks(type=call.x.dtype != np.float32, importance=call.importance is not None)
        lacks(search=call.search and scheme.sub_blocks == 1)
        x = np.ascontiguousarray(call.x)
        codes = np.empty(scheme.codes_shape(x.shape), np.uint8)
        extents = map(ctypes.c_int64, (0, x.size // scheme.length, scheme.length))
        arguments: tuple[Any, ...] = (_TYPES[scheme.name], x.ctypes, codes.ctypes, *extents, None)
        yield Prepared(partial(self._library.ggml_quantize_chunk, *arguments), lambda _: (codes,))

    @offers(DequantizeArguments)
    def dequantize(self, call: DequantizeArguments) -> Ways:
        lacks(dtype=call.to.name != "float32")
        codes, y = np.ascontiguousarray(call.q.codes), np.empty(call.q.shape, np.float32)
        decode = self._library[f"dequantize_row_{str(call.q.scheme).replace('k', 'K')}"]
        yield Prepared(partial(decode, codes.ctypes, y.ctypes, ctypes.c_int64(y.size)), lambda _: y)


def _library_path() -> Path:
    """A build keeps it beside the programs, and an installation in `lib`."""
    if program := shutil.which("llama-quantize"):
        folder = Path(program).resolve().parent
        for place in (folder, folder.parent / "lib"):
            for name in _LIBRARIES:
                if (place / name).is_file():
                    return place / name
    raise NotInstalled("ggml is not installed: put llama.cpp's llama-quantize on the PATH")
