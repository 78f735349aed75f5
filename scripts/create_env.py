"""Build a conda environment without conda: create_env.py ENVIRONMENT_FILE OUTPUT_DIRECTORY."""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler
import yaml


async def create_environment(environment_file: Path, output_directory: Path) -> None:
    """Install the conda packages of `environment_file`, then its `pip:` list, into `output_directory`."""
    environment = yaml.safe_load(environment_file.read_text())
    dependencies = environment["dependencies"]
    specs = [rattler.MatchSpec(entry) for entry in dependencies if isinstance(entry, str)]
    packages = await rattler.solve(environment["channels"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, output_directory.absolute(), show_progress=sys.stderr.isatty())
    if requirements := [name for entry in dependencies if isinstance(entry, dict) for name in entry["pip"]]:
        # -E ignores PYTHONPATH, which holds this script's own dependencies.
        pip = [output_directory / "bin" / "python", "-E", "-m", "pip"]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", *requirements], check=True)


if __name__ == "__main__":
    asyncio.run(create_environment(Path(sys.argv[1]), Path(sys.argv[2])))
