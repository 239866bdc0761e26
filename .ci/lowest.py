"""Prints what the tests require, with each lower bound in pyproject.toml turned into a pin."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

PROJECT = tomllib.loads(Path("pyproject.toml").read_text())["project"]


def pinned(lines: list[str]) -> Iterator[Requirement]:
    for requirement in map(Requirement, lines):
        if requirement.name == PROJECT["name"]:
            for extra in sorted(requirement.extras):
                yield from pinned(PROJECT["optional-dependencies"][extra])
            continue
        requirement.specifier = SpecifierSet(str(requirement.specifier).replace(">=", "=="))
        yield requirement


print(*pinned([*PROJECT["dependencies"], "torchspecs[test]"]), sep="\n")
