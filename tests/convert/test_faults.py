"""A kill, a signal or a full disk at each step that touches the file system, in turn."""

import errno
import io
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from convert.models import saved, weights
from platforms import needs

from lanewise.convert.conversion import Conversion
from lanewise.convert.recipe import ModelRecipe
from lanewise.outputs import file, folder
from lanewise.outputs.file import OutputFile, write_together
from lanewise.system import filesystem

pytestmark = [needs.posix("fork"), pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

CALLS = {os.mkdir, os.rename, os.replace, os.link, os.unlink, os.rmdir, os.chmod}
CALLS |= {os.fsync, io.open, getattr(os, "chown", os.chmod)}
FILE_METHODS = ("write", "seek", "__exit__")  # The last two may flush.
REMOVALS = (os.unlink, os.rmdir)
WRITTEN, FAILED, STOPPED, NO_SUCH_STEP, FAILED_TO_REMOVE = 0, 2, 143, 50, 64


def is_step(frame, event, function):
    if event == "call":
        return frame.f_code is filesystem.exchange.__code__
    if event != "c_call":
        return False
    is_file = isinstance(getattr(function, "__self__", None), io.IOBase)
    return function in CALLS or (is_file and function.__name__ in FILE_METHODS)


def status_with_fault(action, fault, step):
    """Runs the action in a child process, which meets the fault just before that step."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    steps, hit, status = itertools.count(), [], 99

    def watch(frame, event, function):
        if is_step(frame, event, function) and next(steps) == step:
            hit.append(function)
            if fault == "ENOSPC":
                raise OSError(errno.ENOSPC, "No space left on device")
            os.kill(os.getpid(), signal.Signals[fault])

    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.setprofile(watch)
        action()
        status = WRITTEN if hit else NO_SUCH_STEP
    except OSError:
        status = FAILED
    except SystemExit as ending:
        status = ending.code
    finally:
        could_not_remove = fault == "ENOSPC" and hit and hit[0] in REMOVALS
        os._exit(status + FAILED_TO_REMOVE * bool(could_not_remove))


def contents(path):
    """What a reader sees there."""
    if not path.is_dir():
        return path.read_bytes() if path.exists() else None
    return {each.name: contents(each) for each in path.iterdir() if each.name[0] != "."}


def hidden():
    return list(Path().rglob(".lanewise-*"))


def make_model(root, seed, names):
    for name in names:
        saved({"w": weights(4, seed=seed)}, root / f"{name}.safetensors")
    for name in "config.json", "tokenizer.json":
        (root / name).write_text(f'{{"seed": {seed}}}')


def each_fault(action, fault, prepare):
    """The status after each step's fault, and whether the run could have cleaned up."""
    for step in itertools.count():
        for path in Path().glob(".lanewise-*"):
            shutil.rmtree(path)
        prepare()
        status = status_with_fault(action, fault, step)
        if status == NO_SUCH_STEP:
            assert step > 15
            return
        if status in (WRITTEN + FAILED_TO_REMOVE, FAILED + FAILED_TO_REMOVE):
            yield status - FAILED_TO_REMOVE, False
        else:
            yield status, status != -signal.SIGKILL


def cases():
    layouts = ["file", "new file", "folder", "new folder", "mount point"]
    quick = [("file", "SIGKILL"), ("file", "ENOSPC")]
    others = [("no exchange", "SIGKILL"), ("folder", "SIGTERM"), ("file", "SIGTERM")]
    for case in [*itertools.product(layouts, ["SIGKILL", "ENOSPC"]), *others]:
        yield pytest.param(*case, marks=() if case in quick else pytest.mark.slow)


@pytest.mark.parametrize(("layout", "fault"), list(cases()))
def test_convert_leaves_the_old_output_or_the_new(convert, monkeypatch, layout, fault):
    source, out = Path("model/model.safetensors" if "file" in layout else "model"), Path("out")
    make_model(Path("model"), 1, ["model", "vae/model"])
    if layout == "mount point":
        monkeypatch.setattr(folder, "is_mount_point", lambda path: True)
    if layout == "no exchange":
        monkeypatch.setattr(filesystem, "exchange", lambda *paths: False)

    def prepare():
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
        if layout == "file":
            out.write_text("old")
        elif "new" not in layout:
            make_model(out, 2, ["model", "model.fp32", "vae/model"])

    def plan():
        return Conversion(source, out, ModelRecipe("float16"), force="new" not in layout)

    def run():
        plan().run(lambda _: None)

    prepare()
    old = contents(out)
    run()
    new, seen = contents(out), []
    for status, could_clean_up in each_fault(run, fault, prepare):
        now = contents(out)
        if now not in (old, new):
            # Only a kill between the many renames can do this. No loader would take what is there.
            assert (layout, fault) in [("mount point", "SIGKILL"), ("no exchange", "SIGKILL")]
            assert "config.json" not in now
            assert now.items() <= old.items() or now.items() <= new.items()
            # The run that recovers need not see a mount point there, as on a container's host.
            with monkeypatch.context() as patch:
                patch.setattr(folder, "is_mount_point", lambda path: False)
                plan()
            assert (contents(out), hidden()) == (old, [])
        elif status != -signal.SIGKILL:
            # The default action of SIGTERM is right as long as there is nothing to clean up.
            assert status in (WRITTEN, FAILED, STOPPED, -signal.SIGTERM)
            assert now == (new if status == WRITTEN else old)
        if hidden():
            assert not could_clean_up or (fault, status) == ("ENOSPC", WRITTEN)
            Conversion(source, out, ModelRecipe("float16"), force=True)
            assert (contents(out) in (old, new), hidden()) == (True, [])
        seen.append(now)
    assert old in seen and new in seen


@pytest.mark.parametrize("fault", ["ENOSPC", pytest.param("SIGKILL", marks=pytest.mark.slow)])
def test_files_that_belong_together_are_never_mixed(convert, fault):
    paths = [Path("kernels.o"), Path("kernels.h")]

    def prepare():
        for path in paths:
            path.write_bytes(b"old")

    def write():
        write_together({OutputFile(path): b"new" for path in paths})

    for status, _ in each_fault(write, fault, prepare):
        now = {contents(path) for path in paths}
        if fault == "SIGKILL":
            assert now != {b"old", b"new"} and now <= {b"old", b"new", None}
        else:
            assert now == {b"new" if status == WRITTEN else b"old"}


@pytest.mark.parametrize("fault", ["SIGKILL", pytest.param("ENOSPC", marks=pytest.mark.slow)])
@pytest.mark.parametrize("size", [9, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_file_that_is_overwritten_in_place_is_never_lost(convert, monkeypatch, size, fault):
    path, old, new, mended = Path("out"), b"o" * size, b"n" * 20_000, []
    monkeypatch.setattr(file, "is_mount_point", lambda path: True)
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())

    def write():
        OutputFile(path).write(new)

    for status, _ in each_fault(write, fault, lambda: path.write_bytes(old)):
        if contents(path) not in (old, new):
            assert fault == "SIGKILL" and not any(contents(path)[:16])
            mended.append(status)
        OutputFile(path)
        assert contents(path) in ([new] if status == WRITTEN else [old, new]) and not hidden()
    assert mended or fault != "SIGKILL"


ON_A_SMALL_DISK = """
    convert() { "$0" -m lanewise convert "$@" --force > /dev/null; echo $?; }
    mkdir disk && mount -t tmpfs -o size=256k none disk || exit 77
    convert model disk --to float16
    cp -r disk before
    convert model disk --to float64
    diff -r before disk && convert model disk --to bfloat16
    cp -r disk after
    rm disk/* && echo old > disk/file && touch file && mount --bind disk/file file
    convert model/model.safetensors file --to float64
    cat file
    convert model/model.safetensors file --to bfloat16
    cmp file after/model.safetensors && ls -A disk
"""


@pytest.mark.slow
def test_real_mount_points_on_a_disk_that_fills(convert):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    saved({"w": weights(50_000)}, "model/model.safetensors")
    command = [*unshare, "sh", "-c", ON_A_SMALL_DISK, sys.executable]
    ran = subprocess.run(command, capture_output=True, text=True)
    if ran.returncode == 77:
        pytest.skip("this user cannot mount a tmpfs")
    assert ran.stdout.split() == ["0", "2", "0", "2", "old", "0", "file"]
    assert ran.stderr.count("No space left on device") == 2
    assert not hidden()
