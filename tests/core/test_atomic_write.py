import os
import stat
import subprocess
import sys

import pytest

from ctxcalib.io.atomic_write import check_outputs, write_bytes


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666], ids=oct)
def test_overwriting_keeps_the_mode(mode, tmp_path):
    output = tmp_path / "output"
    output.write_bytes(b"old")
    output.chmod(mode)

    def generate_chunks():
        (temporary_path,) = set(tmp_path.iterdir()) - {output}
        assert get_mode(temporary_path) & ~mode == 0
        yield b"new"

    write_bytes(output, generate_chunks())
    assert (output.read_bytes(), get_mode(output)) == (b"new", mode)


def test_a_new_output_follows_the_umask(tmp_path):
    (tmp_path / "reference").touch()
    write_bytes(tmp_path / "output", [b"new"])
    assert get_mode(tmp_path / "output") == get_mode(tmp_path / "reference")


@pytest.mark.parametrize("open_mode", ["ab", "wb"])
@pytest.mark.parametrize(
    "directory",
    ["/dev/fd", "/proc/self/fd", "/proc/thread-self/fd", f"/proc/{os.getpid()}/fd"],
    ids=["dev", "self", "thread", "pid"],
)
def test_a_descriptor_path_continues_the_open_file(directory, open_mode, tmp_path):
    with (tmp_path / "log").open(open_mode, buffering=0) as log:
        log.write(b"1")
        (tmp_path / "link").symlink_to(f"{directory}/{log.fileno()}")
        check_outputs([tmp_path / "link"], [])
        write_bytes(f"{directory}/{log.fileno()}", [b"2"])
        write_bytes(tmp_path / "link", [b"3"])
        log.write(b"4")
    assert (tmp_path / "log").read_bytes() == b"1234"


def test_redirected_stdout_is_appended_to(tmp_path):
    (tmp_path / "log").write_text("1\n")
    code = "from ctxcalib.io.atomic_write import write_json; print(2); write_json('/dev/stdout', 3); print(4)"
    with (tmp_path / "log").open("ab") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "1\n2\n3\n4\n"
