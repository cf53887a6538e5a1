"""The built-in plugins need no more of syncd than any other plugin may use."""

import ast
import importlib
import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
SOURCES = [*REPOSITORY.glob("plugins/**/*.py"), *REPOSITORY.glob("examples/plugin/**/*.py")]
PRIVATE = REPOSITORY / "plugins/syncd_ray/private.py"


def imports_in(path):
    """Dotted names, with those that are used as attributes of an imported package."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.ImportFrom(module=str(module), names=names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.Attribute(value=ast.Name(id="syncd" | "ray" as package), attr=name):
                yield f"{package}.{name}"


def allowed():
    page = (REPOSITORY / "docs/plugins.md").read_text()
    section = page.partition("## What a plugin may import")[2].partition("\n## ")[0]
    for row in re.findall(r"^\| `syncd.*", section, re.MULTILINE):
        module, *names = re.findall(r"`([\w.]+)`", "".join(row.split("|")[1:3]))
        yield from (f"{module}.{name}" for name in names)


def test_plugins_import_only_listed_names():
    used = {name for path in SOURCES for name in imports_in(path) if name.startswith("syncd.")}
    assert len(used) > 30
    assert used - {*allowed(), "syncd.testing"} == set()


def test_each_listed_name_exists():
    for module, _, name in (name.rpartition(".") for name in allowed()):
        assert hasattr(importlib.import_module(module), name), name


def test_rays_private_names_are_in_one_module_and_imported_late():
    def uses_private_names(path):
        return any(re.match(r"ray\.(.*\.)?(_[a-z]|experimental)", n) for n in imports_in(path))

    assert [path for path in SOURCES if uses_private_names(path)] == [PRIVATE]
    assert not re.search(r"^(from|import) ray", PRIVATE.read_text(), re.MULTILINE)
