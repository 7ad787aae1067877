"""The command line of a script whose sections each give one of the manual's tables."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

Lines: TypeAlias = Iterator[list[str]]
"""A table's header, and then its rows."""


def print_sections(
    description: str, folders: Sequence[str], *sections: Callable[..., Lines]
) -> None:
    """Each section is called with the folders, and its docstring is its table's title."""
    named = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    for folder in folders:
        parser.add_argument(folder, type=Path)
    parser.add_argument("sections", nargs="*", help=f"by default all: {', '.join(named)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(named):
        parser.error(f"no section is named {', '.join(sorted(unknown))}")
    for name in arguments.sections or named:
        print(f"\n{named[name].__doc__}\n")
        for index, line in enumerate(named[name](*(getattr(arguments, f) for f in folders))):
            print(f"| {' | '.join(line)} |" + f"\n|{'---|' * len(line)}" * (not index), flush=True)
