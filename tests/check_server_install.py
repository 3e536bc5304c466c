"""Run a stored study's server and commands in an environment made by `make server`.

It is a script, since such an environment has no pytest.
"""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LIMIT_MB = 700
ARCHIVE = Path(__file__).parent / "stored" / "format-1-revision-0002.zip"


def run_command(*arguments):
    print("dissonance", *arguments, flush=True)
    return subprocess.run([sys.executable, "-m", "dissonance", *arguments], capture_output=True, text=True)


def check_size():
    assert importlib.util.find_spec("torch") is None, "This environment has PyTorch."
    megabytes = sum(path.lstat().st_size for path in Path(sys.prefix).rglob("*")) / 1e6
    print(f"The server's environment takes {megabytes:.0f} MB.")
    assert megabytes < LIMIT_MB


def check_commands(directory):
    study, backup = directory / "segments", directory / "backup.zip"
    for arguments in (
        ["status", study],
        ["simulate", study],  # This serves both tasks, with their pictures, over HTTP.
        ["simulate", directory / "classify", "--people", "2"],
        ["export", study],
        ["bonus", study],
        ["rescore", study],
        ["backup", study, backup],
        ["restore", backup, directory / "restored"],
    ):
        result = run_command(*arguments)
        assert result.returncode == 0, result.stdout + result.stderr
    rejection = run_command("explain", study, "--model", "resnet18")
    assert "pip install ." in rejection.stderr and "Traceback" not in rejection.stderr, rejection.stderr


if __name__ == "__main__":
    check_size()
    with tempfile.TemporaryDirectory() as directory:
        shutil.unpack_archive(ARCHIVE, directory)
        check_commands(Path(directory))
    print("The server's installation works.")
