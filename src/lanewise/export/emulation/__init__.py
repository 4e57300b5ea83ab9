"""Exported functions, linked and run under an emulator. No C toolchain is needed."""

from __future__ import annotations

from lanewise.export.emulation.base import Emulator, MissingTool
from lanewise.export.emulation.qemu import Qemu
from lanewise.export.emulation.wasm import Wasmtime
from lanewise.targets.embedded import EMBEDDED_TARGETS


def emulator_for(target: str) -> Emulator:
    """Raises `MissingTool`, which says what to install."""
    return Wasmtime() if target == "wasm32" else Qemu(EMBEDDED_TARGETS[target])


__all__ = ["Emulator", "MissingTool", "emulator_for"]
