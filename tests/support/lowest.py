"""Prints pip's constraints for the lowest version of each dependency. One without a floor fails."""

import re
import sys
import tomllib
from pathlib import Path

# The first release that meets each floor that is not itself a release.
RELEASES = {("flatbuffers", "23.5"): "23.5.8"}

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    for requirement in project["project"]["dependencies"]:
        found = re.match(r"([\w-]+)>=([\d.]+)", requirement)
        name, floor = (found or sys.exit(f"{requirement} has no lowest version")).groups()
        print(f"{name}=={RELEASES.get((name, floor), floor)}")
