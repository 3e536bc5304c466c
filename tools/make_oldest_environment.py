"""Create a virtual environment with each dependency at the lower bound that pyproject.toml declares.

PyTorch is too large to install twice, so it is linked from the environment that runs this script.
"""

import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LINKED_PACKAGES = re.compile(r"torch|torchvision|triton|(nvidia|cuda)[-_].+")


def read_lower_bounds() -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    matches = (re.match(r"([\w-]+)(?:\[.+\])?>=([\d.]+)", line) for line in project["dependencies"])
    return {match[1]: match[2] for match in matches}


def link_pytorch(directory: Path) -> dict[str, str]:
    """Link `LINKED_PACKAGES` into the environment `directory`, and return their versions."""
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    packages = [package for package in distributions() if LINKED_PACKAGES.fullmatch(package.name)]
    paths = {package.locate_file(file.parts[0]) for package in packages for file in package.files}
    for path in paths:
        if path.name not in ("..", "__pycache__"):
            (site_packages / path.name).symlink_to(path)
    return {package.name: package.version for package in packages}


def create_environment(directory: Path) -> None:
    venv.create(directory, clear=True, symlinks=True, with_pip=True)
    # Pinning the linked packages stops pip from uninstalling them through the links.
    versions = read_lower_bounds() | link_pytorch(directory)
    constraints = directory / "constraints.txt"
    constraints.write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))
    pip = [directory / "bin" / "python", "-m", "pip"]
    options = ["--quiet", "--no-compile", "--constraint", constraints]
    subprocess.run([*pip, "install", *options, "--editable", f"{ROOT}[cluster,dev,postgres]"], check=True)
    subprocess.run([*pip, "check"], check=True)


if __name__ == "__main__":
    create_environment(Path(sys.argv[1]).resolve())
