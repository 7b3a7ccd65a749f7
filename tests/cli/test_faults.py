"""Closed pipes, signals, full disks and odd output files, against the real process where that matters."""

import errno
import json
import os
import select
import signal
import subprocess
import sys
import threading

import pytest

FFCLI = [sys.executable, "-m", "ffcli"]
GRAPH = {"nodes": [{"name": "x", "op": "input", "attrs": {"shape": [2]}}, {"name": "y", "op": "relu", "inputs": ["x"]}]}

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs pipes, signals and devices")


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["export-json", "transformer"], ["--help"], ["--version"]])
def test_a_closed_pipe_is_silent(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*FFCLI, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_file_and_no_traceback(tmp_path, number):
    os.mkfifo(pipe := tmp_path / "model")
    process = subprocess.Popen(
        [*FFCLI, "export-json", pipe, "-o", tmp_path / "out.json"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with pipe.open("wb"):  # this returns once the command is reading
        process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert list(tmp_path.iterdir()) == [pipe]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(cli, tmp_path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    (old := tmp_path / "out.json").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    assert cli("export-json", "split_test", "-o", old).code != 0
    assert (old.read_text(), list(tmp_path.iterdir())) == ("old", [old])


@pytest.mark.skipif(not os.path.lexists("/dev/full"), reason="needs /dev/full")
def test_a_full_device_is_one_message():
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        done = subprocess.run([*FFCLI, "export-json", "split_test"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: standard output: cannot write: no space left on device\n")


def test_a_folder_that_cannot_be_written_is_named(cli, tmp_path):
    result = cli("export-json", "split_test", "-o", tmp_path / "missing" / "out.json")
    assert result.code == 1
    assert "out.json: cannot write: no such file or directory" in result.err


def test_bad_input_leaves_the_output_as_it_was(cli, tmp_path):
    (old := tmp_path / "out.json").write_text("old")
    assert cli("export-json", "-", "-o", old, stdin="{").code == 1
    assert old.read_text() == "old"


def test_the_output_may_be_the_input_and_keeps_its_mode_and_links(cli, tmp_path):
    (path := tmp_path / "model.json").write_text(json.dumps(GRAPH))
    path.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(path)
    assert cli("infer-shapes", link, "-o", link).code == 0
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert json.loads(path.read_text())["nodes"][1]["outputs"][0]["shape"] == [2]


def test_a_named_pipe_is_written_to_not_replaced(cli, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    assert cli("export-json", "split_test", "-o", pipe).code == 0
    reader.join()
    assert pipe.is_fifo()
    assert received == [cli("export-json", "split_test").data]


def test_dev_stdout_appends_to_a_file_that_the_shell_opened(tmp_path):
    (log := tmp_path / "log").write_text("before\n")
    with log.open("ab") as stdout:
        subprocess.run([*FFCLI, "export-json", "single_operator", "-o", "/dev/stdout"], stdout=stdout, check=True)
    assert log.read_text().startswith("before\n{")


def test_the_extension_of_another_format_gets_the_right_command(cli, tmp_path):
    result = cli("export-json", "split_test", "-o", tmp_path / "picture.SVG")
    assert (result.code, list(tmp_path.iterdir())) == (1, [])
    assert "export-svg" in result.err


def test_control_characters_in_a_name_do_not_reach_the_terminal(cli):
    result = cli("infer-shapes", "\x1b[2Jmodel.json")
    assert "\x1b" not in result.err
    assert "\\x1b[2Jmodel.json" in result.err


@pytest.mark.slow
@pytest.mark.skipif(not os.path.lexists("/dev/full"), reason="needs /dev/full")
def test_help_onto_a_full_device_is_one_message():
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        done = subprocess.run([*FFCLI, "--help"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: no space left on device\n")


@pytest.mark.slow
def test_a_closed_standard_output_matters_only_to_a_result_that_goes_there(tmp_path):
    def run(*arguments):
        command = [*FFCLI, "summary", "split_test", *arguments]
        return subprocess.run(command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: os.close(1))

    assert run().stderr == "error: standard output: cannot write: bad file descriptor\n"
    assert run("-o", tmp_path / "out.json").returncode == 0


def test_a_message_does_not_move_to_standard_output_when_standard_error_is_closed():
    done = subprocess.run([*FFCLI, "summary", "nothing"], stdout=subprocess.PIPE, preexec_fn=lambda: os.close(2))
    assert (done.returncode, done.stdout) == (1, b"")


def test_an_interrupt_during_start_up_is_silent():
    program = (
        "import sys, ffcli.__main__\n"
        "def interrupt(event, details):\n"
        "    if event == 'import' and details[0] == 'typer':\n"
        "        raise KeyboardInterrupt\n"
        "sys.addaudithook(interrupt)\n"
        "ffcli.__main__.main()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


@pytest.mark.parametrize("ending", ["/", "/."])
def test_the_name_of_a_folder_does_not_become_a_file(cli, tmp_path, ending):
    result = cli("export-json", "split_test", "-o", f"{tmp_path}/new{ending}")
    assert (result.code, list(tmp_path.iterdir())) == (1, [])
    assert "needs the name of a file" in result.err


@pytest.mark.parametrize("arguments", [["\ud800.json"], ["split_test", "-o", "\ud800.json"]])
def test_a_path_that_the_locale_cannot_spell_is_named(cli, arguments):
    assert "cannot be spelt in this locale's encoding" in cli("export-json", *arguments).err


@pytest.mark.slow
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["export-json", "transformer"], ["--help"]])
def test_a_write_that_is_cut_short_is_an_error(tmp_path, arguments, unbuffered):
    import resource

    with (tmp_path / "cut").open("wb") as file:
        done = subprocess.run(
            [*FFCLI, *arguments],
            stdout=file,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
        )
    assert done.returncode == 1
    assert b"file too large" in done.stderr


@pytest.mark.slow
def test_a_pipe_that_does_not_block_gets_the_whole_result(cli):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    arguments = ["export-model-arch", "transformer"]
    with subprocess.Popen([*FFCLI, *arguments], stdout=writer, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as process:
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe:
            received = pipe.read()
    assert (process.returncode, received) == (0, cli(*arguments).data)


@pytest.mark.parametrize("number", ["SIGKILL", pytest.param("SIGHUP", marks=pytest.mark.slow)])
def test_a_killed_export_takes_its_layout_process_with_it(tmp_path, number):
    # The stand-in for Graphviz and its own child hold a pipe open for as long as either lives.
    os.mkfifo(alive := tmp_path / "alive")
    (tmp_path / "dot").write_text(f"#!/bin/sh\n/bin/sleep 30 > '{alive}'\necho outlived > '{tmp_path}/outlived'\n")
    (tmp_path / "dot").chmod(0o755)
    with (
        subprocess.Popen(
            [*FFCLI, "export-svg", "split_test"],
            env=os.environ | {"PATH": str(tmp_path)},
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        ) as process,
        alive.open("rb") as pipe,
    ):
        process.send_signal(getattr(signal, number))
        assert select.select([pipe], [], [], 20)[0]
        assert pipe.read() == b""
    assert not (tmp_path / "outlived").exists()


@pytest.mark.parametrize("extension", ["pdf", "SVG", "png", "gv", "html", "onnx"])
def test_another_formats_extension_is_refused_with_its_command(cli, tmp_path, extension):
    result = cli("export-json", "split_test", "-o", tmp_path / f"out.{extension}")
    assert result.code == 1
    assert f"ffcli export-{extension.lower().replace('gv', 'dot')}" in result.err
    assert list(tmp_path.iterdir()) == []
