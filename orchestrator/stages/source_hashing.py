"""Hashes the source code that a module reaches through its imports."""

import ast
import functools
import importlib.util
import json
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

from ...search_spaces.study import Study
from ...trainables.common.files import hash_file
from ...trainables.common.user_code import cache_user_code, clear_user_code_caches
from ..storage.hashing import hash_json

# Matched by name, since a cluster's environment modules install libraries outside sys.prefix.
_LIBRARY_DIRECTORIES = frozenset({"site-packages", "dist-packages"})

_IMPORT_PATH = re.compile(r'"([^\W\d][\w.]*:[^\W\d][\w.]*)"')
# An import path that is itself a key, as in `loss.terms.module:name`, follows the key's sections.
_KEY_PREFIX = re.compile(r'"[^"]*?\bloss\.terms\.')
# Following the imports of `torch.optim` would hash all of torch. A stage records its version.
_UNHASHED_PACKAGES = frozenset({"optuna", "torch", "torchaudio", *sys.stdlib_module_names})
_AVSWEEP_PACKAGE = __name__.partition(".")[0]

_user_file_versions: dict[Path, int | None] = {}  # of the files that this process has hashed


def hash_sources(roots: Iterable[str], skip: tuple[str, ...] = ()) -> dict[str, str]:
    """Return a hash by module name for `roots` and their imports, except the prefixes in `skip`.

    Comments, docstrings and formatting are ignored. Imports are followed within the roots' packages
    and into local files, but not into libraries.
    """
    pending = list(roots)
    packages = {name.partition(".")[0] for name in pending}
    hashes: dict[str, str] = {}
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        if name in hashes or name.startswith(skip):
            continue
        if (package in packages or is_local_package(package)) and (source := _hash_module(name)):
            hashes[name], imported = source
            pending += imported
    return hashes


def _find_module_spec(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ImportError, ValueError:  # an attribute of a module, or an optional module
        return None


@cache_user_code
def is_local_package(package: str) -> bool:
    spec = None if package in sys.stdlib_module_names else _find_module_spec(package)
    locations = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return any(_LIBRARY_DIRECTORIES.isdisjoint(Path(location).parts) for location in locations)


@cache_user_code
def _hash_module(name: str) -> tuple[str, list[str]] | None:
    spec = _find_module_spec(name)
    if spec is None or not (spec.origin or "").endswith(".py"):
        return None
    return _hash_file(Path(spec.origin or ""), spec.parent)


def _hash_file(path: Path, package: str | None) -> tuple[str, list[str]]:
    """Return the hash of the module at `path`, and the names that it imports."""
    version = _get_file_version(path)
    if (package or "").partition(".")[0] != _AVSWEEP_PACKAGE:
        _user_file_versions[path] = version
    return _hash_file_version(path, package, version)


def _get_file_version(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


@functools.cache
def _hash_file_version(
    path: Path, package: str | None, version: int | None
) -> tuple[str, list[str]]:
    tree = _DocstringRemover().visit(ast.parse(path.read_bytes(), path))
    return hash_json(ast.unparse(tree)), list(_iter_imports(tree, package))


@cache_user_code
def hash_checkout_sources(directory: str, root: str) -> dict[str, str]:
    """Hash the module `root` of a checkout and its imports there, by relative path."""
    pending, hashes = [root], {}
    while pending:
        parts = pending.pop().split(".")
        packages = (Path(*parts[:count], "__init__.py") for count in range(1, len(parts) + 1))
        for path in (*packages, Path(*parts[:-1], f"{parts[-1]}.py")):
            if (name := path.as_posix()) not in hashes and (directory / path).is_file():
                try:
                    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                        hashes[name], imported = _hash_file(
                            directory / path, ".".join(path.parent.parts)
                        )
                except SyntaxError, ImportError:  # importing the network reports it, if it matters
                    hashes[name], imported = hash_file(directory / path), []
                pending += imported
    return hashes


def _iter_imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Pass(self, node: ast.Pass) -> None:
        return None


def list_user_modules(study: Study) -> list[str]:
    """Return the modules that `study` names by import path: recipes, metrics and plug-ins."""
    text = json.dumps(study.model_dump(mode="json"), ensure_ascii=False)
    return select_user_modules(_IMPORT_PATH.findall(_KEY_PREFIX.sub('"', text)))


def select_user_modules(import_paths: Iterable[str]) -> list[str]:
    modules = {path.partition(":")[0] for path in import_paths}
    return sorted(name for name in modules if name.partition(".")[0] not in _UNHASHED_PACKAGES)


def forget_edited_modules() -> None:
    """Unload the user's modules if one has changed since it was hashed, as in a notebook."""
    clear_user_code_caches()
    importlib.invalidate_caches()
    if all(_get_file_version(path) == version for path, version in _user_file_versions.items()):
        return
    files = {str(path) for path in _user_file_versions}
    modules = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    packages = {
        name.partition(".")[0] for name in modules if modules[name].get("__file__") in files
    }
    packages = set(filter(is_local_package, packages - {"__main__"}))
    for name in modules:
        if name.partition(".")[0] in packages:
            del sys.modules[name]
    _user_file_versions.clear()


def hash_user_sources(modules: list[str]) -> dict[str, str]:
    """Hash `modules`, and the other user modules that they import, by name."""
    return hash_sources(modules, skip=("avsweep.",))
