"""Imports from a checkout in isolation, so that checkouts with equal package names coexist."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

from ...common.user_code import cache_user_code


class Checkout:
    """A directory of source code, whose modules are importable only while it is active."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._modules: dict[str, ModuleType] = {}
        self._top_level_names = {
            path.stem
            for path in Path(directory).iterdir()
            if path.stem.isidentifier()
            and (path.suffix == ".py" or any(path.glob("*.py")) or any(path.glob("*/*.py")))
        } - {*sys.stdlib_module_names, "__main__", "avsweep"}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Put the checkout first on `sys.path`, and hide other modules with its modules' names."""
        hidden, dont_write_bytecode = self._pop_modules(), sys.dont_write_bytecode
        sys.modules.update(self._modules)
        sys.path.insert(0, self.directory)
        sys.dont_write_bytecode = True  # leaves the checkout unchanged
        try:
            with redirect_stdout(sys.stderr):  # keeps its prints out of a command's results
                yield
        finally:
            sys.dont_write_bytecode = dont_write_bytecode
            sys.path.remove(self.directory)
            self._modules = self._pop_modules()
            sys.modules.update(hidden)

    def _pop_modules(self) -> dict[str, ModuleType]:
        roots = self._top_level_names & sys.modules.keys()
        prefixes = tuple(f"{root}." for root in roots)
        names = [*roots, *(n for n in list(sys.modules) if n.startswith(prefixes))] if roots else []
        return {name: sys.modules.pop(name) for name in names}


@cache_user_code
def open_checkout(directory: str) -> Checkout:
    return Checkout(directory)
