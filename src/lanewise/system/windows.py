"""Calls into Windows: for code pages and for who may change a file. Only Windows imports this."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from ctypes import byref, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

_COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
_READ_WRITE, _EXECUTE_READ = 0x04, 0x20
_THIS_PROCESS = ctypes.c_void_p(-1)


def call(name: str, *arguments: Any, library: str = "kernel32") -> None:
    """Calls a function that returns zero when it fails, and raises `OSError` if it does.

    A Python int is passed as 32 bits, so an address or a size must be given its ctypes type.
    """
    if not load(library)[name](*arguments):
        raise ctypes.WinError(ctypes.get_last_error())


def address_of(name: str) -> int:
    """Where a function of Python, of the C library or of Windows lies."""
    for library in ctypes.pythonapi, load("ucrtbase"), load("kernel32"):
        if function := getattr(library, name, None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    raise RuntimeError(f"this process has no function {name}")


class CodePages:
    """Memory that is written once, and can then be run until it is closed."""

    def __init__(self, size: int) -> None:
        allocate = load("kernel32")["VirtualAlloc"]
        allocate.restype = ctypes.c_void_p
        self.address: int = allocate(None, ctypes.c_size_t(size), _COMMIT_AND_RESERVE, _READ_WRITE)
        if not self.address:
            raise MemoryError("no memory is left for a kernel's code")

    def fill(self, code: bytes) -> None:
        ctypes.memmove(self.address, code, len(code))
        pages = ctypes.c_void_p(self.address), ctypes.c_size_t(len(code))
        call("VirtualProtect", *pages, _EXECUTE_READ, ctypes.byref(ctypes.c_uint32()))
        call("FlushInstructionCache", _THIS_PROCESS, *pages)

    def close(self) -> None:
        call("VirtualFree", ctypes.c_void_p(self.address), ctypes.c_size_t(0), _RELEASE)


@cache
def load(library: str) -> Any:
    return ctypes.WinDLL(library, use_last_error=True)


# The system and the administrators can do anything anyway. The other two stand for the owner.
_TRUSTED = ("S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4")
# These name sandboxed applications, which get no more access than the user who runs them has.
_APPLICATIONS = "S-1-15-"

_FILE_OBJECT = 1
_OWNER, _ACCESS_LIST = 0x1, 0x4
_MOST_DESCRIPTOR_BYTES = 1 << 17
_DENYING_ENTRY = 1
# Writing, appending, deleting a child, changing the list or the owner, and the generic rights.
_CHANGING_RIGHTS = 0x2 | 0x4 | 0x40 | 0x4_0000 | 0x8_0000 | 0x1000_0000 | 0x4000_0000
_PROCESS_TOKEN, _TOKEN_USER = c_void_p(-4), 1


class _AccessList(ctypes.Structure):
    _fields_ = (
        ("revision", ctypes.c_uint16),
        ("size", ctypes.c_uint16),
        ("count", ctypes.c_uint16),
    )


class _AccessEntry(ctypes.Structure):
    """The identifier of a user or group follows these fields."""

    _fields_ = (
        ("kind", ctypes.c_uint8),
        ("flags", ctypes.c_uint8),
        ("size", ctypes.c_uint16),
        ("rights", ctypes.c_uint32),
    )


def is_mine_and_is_shared(path: Path) -> tuple[bool, bool]:
    """Whether this user or the system owns it, and whether any other user may change it."""
    owner, access_list, descriptor = c_void_p(), c_void_p(), c_void_p()
    parts = byref(owner), None, byref(access_list), None, byref(descriptor)
    read_security = load("advapi32").GetNamedSecurityInfoW
    if error := read_security(str(path), _FILE_OBJECT, _OWNER | _ACCESS_LIST, *parts):
        raise ctypes.WinError(error)
    try:
        # With no list at all, as on a FAT disk, everyone may do everything.
        is_shared = not access_list or not all(map(_is_trusted, _writers(access_list)))
        return _is_trusted(_text_of(owner)), is_shared
    finally:
        load("kernel32").LocalFree(descriptor)


def copy_access_list(old: Path, new: Path) -> None:
    descriptor, length = ctypes.create_string_buffer(_MOST_DESCRIPTOR_BYTES), ctypes.c_uint32()
    arguments = str(old), _ACCESS_LIST, descriptor, len(descriptor), byref(length)
    call("GetFileSecurityW", *arguments, library="advapi32")
    call("SetFileSecurityW", str(new), _ACCESS_LIST, descriptor, library="advapi32")


def _writers(access_list: c_void_p) -> Iterator[str]:
    for number in range(_AccessList.from_address(access_list.value or 0).count):
        entry = ctypes.pointer(_AccessEntry())
        call("GetAce", access_list, number, byref(entry), library="advapi32")
        if entry.contents.kind != _DENYING_ENTRY and (entry.contents.rights & _CHANGING_RIGHTS):
            yield _text_of(byref(entry.contents, ctypes.sizeof(_AccessEntry)))


def _is_trusted(account: str) -> bool:
    return account in (_this_user(), *_TRUSTED) or account.startswith(_APPLICATIONS)


@cache
def _this_user() -> str:
    answer, length = (c_void_p * 32)(), ctypes.c_uint32()
    arguments = _PROCESS_TOKEN, _TOKEN_USER, answer, ctypes.sizeof(answer), byref(length)
    call("GetTokenInformation", *arguments, library="advapi32")
    return _text_of(c_void_p(answer[0]))


def _text_of(identifier: object) -> str:
    text = ctypes.c_wchar_p()
    call("ConvertSidToStringSidW", identifier, byref(text), library="advapi32")
    try:
        return text.value or ""
    finally:
        load("kernel32").LocalFree(text)
