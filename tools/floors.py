"""Prints a requirements file with the oldest release that setup.cfg allows of each dependency, for `make test-floors`.

PyTorch is left out unless --torch is given: on Linux, PyPI's build brings gigabytes of CUDA with it.
"""

import argparse
import configparser
import sys
from pathlib import Path

from packaging.requirements import Requirement

DEVELOPERS_EXTRAS = ("benchmark", "test")


def requirements() -> list[Requirement]:
    """Those of the core, and of the extras that users install."""
    config = configparser.ConfigParser(interpolation=None)
    config.read(Path(__file__).parents[1] / "setup.cfg", encoding="utf-8")
    extras = [text for name, text in config["options.extras_require"].items() if name not in DEVELOPERS_EXTRAS]
    lines = "\n".join([config["options"]["install_requires"], *extras]).splitlines()
    return [Requirement(line) for line in lines if line]


def at_floor(requirement: Requirement) -> str:
    floors = [bound.version for bound in requirement.specifier if bound.operator in (">=", "==")]
    if not floors:
        sys.exit(f"setup.cfg gives {requirement.name} no floor.")
    marker = f"; {requirement.marker}" if requirement.marker else ""
    return f"{requirement.name}=={floors[0]}{marker}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", action="store_true", help="include PyTorch")
    with_torch = parser.parse_args().torch
    for requirement in requirements():
        pin = at_floor(requirement)
        if with_torch or requirement.name != "torch":
            print(pin)


if __name__ == "__main__":
    main()
