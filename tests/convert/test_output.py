"""The output appears whole or not at all, replaces nothing unasked, and takes little memory."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from convert.models import loaded, model_folder, saved, weights, zeros_file
from ops.judge import mostly_slow
from platforms import needs

from lanewise.convert.conversion import Conversion
from lanewise.convert.recipe import ModelRecipe

COMMAND = [sys.executable, "-m", "lanewise", "convert", "in", "out", "--to", "float16"]


def mode(path):
    return Path(path).stat().st_mode & 0o777


def test_a_file_is_replaced_only_by_force_and_keeps_its_mode(convert, refused):
    source, large = saved({"w": weights(2)}), saved({"w": np.float32([1e9])}, "large")
    Path("out").write_text("precious")
    Path("out").chmod(0o600)
    own_mode = mode("out")
    refused("--force", source)
    assert convert(large, "out", "--to", "half", "--force").status == 1
    assert Path("out").read_text() == "precious"
    assert convert(source, "out", "--to", "float16", "--force").status == 0
    assert loaded("out")["w"][2] == weights(2).astype("float16").tobytes()
    assert mode("out") == own_mode


@needs.LINKS
def test_an_input_file_is_never_replaced(refused):
    source = saved({"w": weights(2)})
    Path("link").symlink_to(source)
    Path("hard").hardlink_to(source)
    for pair in (source, source), (source, "link"), ("link", source), (source, "hard"):
        refused("would replace the input", *pair, "--force")


@pytest.mark.parametrize("through", ["out/model.safetensors", "hop", "out/onward.safetensors"])
@needs.LINKS
def test_a_folder_that_the_input_links_into_is_never_replaced(refused, through):
    saved({"w": weights(2)}, "out/model.safetensors")
    Path("hop").symlink_to("out/model.safetensors")
    Path("out/onward.safetensors").symlink_to(saved({"w": weights(2)}).absolute())
    Path("model").mkdir()
    Path("model/model.safetensors").symlink_to(f"../{through}")
    refused(f"replace the input {Path('model/model.safetensors')}", "model", "out", "--force")


@needs.LINKS
def test_links_are_written_through(convert):
    source = saved({"w": weights(2)}, "model/model.safetensors")
    Path("folder").mkdir()
    for target in "folder", "absent":
        Path(f"to-{target}").symlink_to(target)
    for options in [], ["--force"]:
        assert convert("model", "to-folder", "--to", "float16", *options).status == 0
        assert convert(source, "to-absent", "--to", "float16", *options).status == 0
        assert loaded("folder/model.safetensors") == loaded("absent")
        assert Path("to-folder").is_symlink() and Path("to-absent").is_symlink()


@pytest.mark.parametrize("name", ["thesis.docx", ".git/HEAD", "b/model.safetensors", "vae/notes"])
def test_a_strangers_file_is_never_deleted(refused, name):
    for folder in "model", "model/vae", "out":
        saved({"w": weights(2)}, f"{folder}/model.safetensors")
    saved({"w": weights(2)}, f"out/{name}")
    named = Path(name) if name.startswith("vae") else name.split("/")[0]
    for options in [], ["--force"]:
        refused(f"out holds {named}, which", "model", "out", *options)


def test_unrelated_weights_are_kept_but_old_shards_are_not(convert, refused):
    for name in "model/model", "out/mylora", "out/model-00001-of-00002":
        saved({"w": weights(2)}, f"{name}.safetensors")
    refused("out holds mylora.safetensors, which", "model", "out", "--force")
    Path("out/mylora.safetensors").rename("out/model.safetensors.index.json")
    assert convert("model", "out", "--to", "float16", "--force").status == 0
    assert os.listdir("out") == ["model.safetensors"]


@pytest.mark.parametrize("name", ["sdxl.safetensors", "sdxl.safetensors.index.json"])
def test_a_readme_does_not_make_a_folder_an_old_output(refused, name):
    for path in "model/model.safetensors", f"out/{name}":
        saved({"w": weights(2)}, path)
    for folder in "model", "out":
        Path(folder, "README.md").write_text("A model card.")
    refused(f"out holds {name}, which", "model", "out", "--force")


def test_an_old_output_may_have_another_type_in_its_name(convert):
    saved({"w": weights(2)}, "model/model.fp16.safetensors")
    for to, name in ("float16", "model.fp16"), ("bfloat16", "model"), ("float16", "model.fp16"):
        assert convert("model", "out", "--to", to, "--force").status == 0
        assert os.listdir("out") == [f"{name}.safetensors"]


@pytest.mark.parametrize("name", ["adapter_model", "my_finetune", "model_v2", "model.non_ema"])
def test_other_weights_beside_an_old_output_are_kept(refused, name):
    for root in "model", "out":
        model_folder({"w": weights(2)}, root=root)
    saved({"w": weights(2)}, f"out/{name}.safetensors")
    refused(f"out holds {name}.safetensors, which", "model", "out", "--force")


@needs.posix("modes")
def test_no_output_is_open_to_more_people_than_its_input(convert):
    source = model_folder({"w": weights(2)})
    (shard,) = source.glob("*.safetensors")
    shard.chmod(0o640)
    assert convert(shard, "file", "--to", "float16").status == 0
    assert convert(source, "out", "--to", "float16").status == 0
    assert mode("file") == mode(f"out/{shard.name}") == mode(shard) & mode("out/config.json")
    assert (mode("out"), mode("out/config.json")) == (mode(source), mode(source / "config.json"))
    source.chmod(0o700)
    for out in "out", "new":
        assert convert(source, out, "--to", "float16", "--force").status == 0
        assert {mode(out), *map(mode, Path(out).iterdir())} == {0o700, 0o600}


def test_a_folder_loses_its_old_weights_and_keeps_its_modes(convert, refused):
    source = saved({"w": weights(2)}, "models/a/model.safetensors")
    for name in "stale.safetensors", "model.safetensors":
        saved({"old": weights(2)}, f"out/{name}").chmod(0o640)
    Path("out/model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "stale.safetensors"}}'
    )
    source.chmod(0o644)
    Path("out").chmod(0o750)
    own_modes = mode("out"), mode("out/model.safetensors")
    refused("--force", "models/a")
    refused("not a regular file", source, "out", "--force")
    refused("not a folder", "models/a", saved({"w": weights(2)}, "file"), "--force")
    for out in "models", "models/a", "models/a/half":
        refused("must be apart", "models/a", out, "--force")
    ran = convert("models/a", "out", "--to", "float16", "--force")
    assert "Deleted from the old output: model.safetensors.index.json, stale.safetensors" in ran.out
    assert os.listdir("out") == ["model.safetensors"]
    assert (mode("out"), mode("out/model.safetensors")) == own_modes


def test_a_file_saved_in_the_folder_meanwhile_is_not_deleted(convert):
    for folder in "model", "out":
        saved({"w": weights(2)}, f"{folder}/model.safetensors")
    conversion = Conversion(Path("model"), Path("out"), ModelRecipe("float16"), force=True)
    with pytest.raises(ValueError, match="out holds notes"):
        conversion.run(lambda _: Path("out/notes").write_text("precious"))
    assert sorted(os.listdir("out")) == ["model.safetensors", "notes"]


def test_a_second_run_to_the_same_output_is_refused(convert):
    source, second = saved({"w": weights(2)}), []
    conversion = Conversion(source, Path("out"), ModelRecipe("float16"))
    conversion.run(lambda _: second.append(convert(source, "out", "--to", "float64")))
    assert "another run is writing" in second[0].err
    assert loaded("out")["w"][0] == "F16"


def test_a_closed_pipe_does_not_change_the_status(convert):
    saved({"w": weights(2)}, "in")
    reader, writer = os.pipe()
    os.close(reader)
    ran = subprocess.run(COMMAND, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr, list(loaded("out"))) == (0, b"", ["w"])


@pytest.mark.slow
@needs.posix("/dev/stdout")
def test_standard_output_gets_the_file_and_standard_error_the_report(convert):
    convert(saved({"w": weights(2)}, "in"), "out", "--to", "float16")
    command = ["/dev/stdout" if word == "out" else word for word in COMMAND]
    ran = subprocess.run(command, capture_output=True, check=True)
    assert (ran.stdout, b"Cast 1 tensor" in ran.stderr) == (Path("out").read_bytes(), True)


def test_a_file_that_appears_meanwhile_is_not_replaced(convert):
    conversion = Conversion(saved({"w": weights(2)}), Path("out"), ModelRecipe("float16"))
    with pytest.raises(ValueError, match="exists"):
        conversion.run(lambda _: Path("out").write_text("precious"))
    assert Path("out").read_text() == "precious"


def test_an_input_that_shrinks_meanwhile(convert):
    conversion = Conversion(zeros_file("in", 1 << 20), Path("out"), ModelRecipe("float16"))
    with pytest.raises(ValueError, match="truncated"):
        conversion.run(lambda _: os.truncate("in", 1000))
    assert os.listdir() == ["in"]


def test_a_write_that_fails_as_on_a_full_disk(refused):
    resource = pytest.importorskip("resource")
    source, limits = zeros_file("in", 1 << 22), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        refused("out was not written", source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def signalled(number, disposition):
    """The exit status of a conversion that gets a signal while it writes."""
    with subprocess.Popen(
        COMMAND, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(number, disposition)
    ) as child:
        while child.poll() is None and not any(p.stat().st_size for p in Path().glob(".*/new")):
            time.sleep(0.005)
        child.send_signal(number)
        assert b"Traceback" not in child.stderr.read()
    return child.returncode


@pytest.mark.parametrize("name", mostly_slow(["SIGINT", "SIGTERM", "SIGHUP"], "SIGINT"))
@needs.posix("signals between processes")
def test_a_signal_leaves_nothing_behind(convert, name):
    zeros_file("in", 1 << 30)
    number = signal.Signals[name]
    assert (signalled(number, signal.SIG_DFL), os.listdir()) == (128 + number, ["in"])


@pytest.mark.slow
@needs.posix("SIGHUP")
def test_nohup_is_respected(convert):
    zeros_file("in", 1 << 26)
    assert (signalled(signal.SIGHUP, signal.SIG_IGN), sorted(os.listdir())) == (0, ["in", "out"])


@pytest.mark.slow
@needs.posix("pseudo-terminals")
def test_progress_is_shown_on_a_terminal(convert):
    zeros_file("in", 1 << 20)
    (screen, terminal), shown = os.openpty(), b""
    with subprocess.Popen(COMMAND, stderr=terminal, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        with open(screen, "rb", buffering=0) as file, suppress(OSError):
            while data := file.read(4096):
                shown += data
    assert b"100%" in shown


def peak_bytes(*arguments):
    """Of a conversion in a process of its own, which must not have imported PyTorch."""
    script = """if True:
        import atexit, sys
        from lanewise.cli import main
        atexit.register(lambda: print(open("/proc/self/status").read(), "torch" in sys.modules))
        main(["convert", *sys.argv[1:]])
    """
    words = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()
    assert words[-1] == "False"
    return int(words[words.index("VmHWM:") + 1]) * 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_gigabyte_takes_under_300_mb(convert):
    zeros_file("in", 300_000_000)
    peak, size = peak_bytes("in", "out", "--to", "bfloat16"), Path("out").stat().st_size
    Path("out").unlink()
    assert peak < 300e6 and 600_000_000 < size < 600_001_000


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_100_000_tensors_take_under_300_mb(convert):
    names = (f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.up_proj" for n in range(100_000))
    model_folder(dict.fromkeys((f"{name}.weight" for name in names), weights(2, 32)))
    assert peak_bytes("model", "out", "--to", "int4") < 300e6
