"""Outside `_compat` and `internals`, no package uses a private name that it does not define."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "torchspecs"
# Underscored, and yet documented: the methods of a named tuple, and those that TorchRL asks a
# subclass to write. `tests/compat` holds TorchRL to the ones that it has.
NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}
TORCHRL_HOOKS = {"_reset", "_step", "_set_seed", "_call", "_inv_call"}
BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE


def may_use_internals(path):
    # Migrations read the private attributes of objects that earlier releases pickled.
    allowed = {"_compat", "internals", "internals.py", "classic.py", "migrations"}
    return not allowed.isdisjoint(path.parts)


def is_call(node, names):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in names


def is_namespace(node):
    return is_call(node, {"vars"}) or getattr(node, "attr", None) == "__dict__"


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if getattr(node.value, "id", None) == "self" else []


def used_in(tree):
    """Each name that is reached through something else, and whether it must be another's."""
    for node in ast.walk(tree):
        text = None
        if isinstance(node, ast.Attribute):
            through_super = is_call(node.value, {"super"}) and node.attr in TORCHRL_HOOKS
            yield from [] if through_super else [(node, node.attr, False)]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                path = [part for part in path if part]
                # The underscored modules at the top, such as `_files`, are for every package.
                ours = path[0] == "torchspecs"
                yield from ((node, part, not ours) for part in path[2 if ours else 0 :])
        elif is_call(node, BY_NAME):
            text = node.args[1]
        elif isinstance(node, ast.Subscript) and is_namespace(node.value):
            text = node.slice
        elif isinstance(node, ast.Call) and is_namespace(getattr(node.func, "value", None)):
            text = next(iter(node.args), None)
        if isinstance(text, ast.Constant):
            yield node, text.value, False


def foreign_private_names(sources):
    trees, own = {path: ast.parse(text) for path, text in sources.items()}, defaultdict(set)
    for path, tree in trees.items():
        own[path.parts[0]].update(defined_in(tree))
    return [
        f"{path}:{node.lineno} {name}"
        for path, tree in trees.items()
        for node, name, is_foreign in used_in(tree)
        if not may_use_internals(path)
        and is_private(name)
        and (is_foreign or name not in own[path.parts[0]])
    ]


def read_source():
    return {path.relative_to(SOURCE): path.read_text("utf-8") for path in SOURCE.rglob("*.py")}


def test_no_package_uses_anothers_private_name():
    assert foreign_private_names(read_source()) == []


@pytest.mark.parametrize(
    "line",
    [
        "policy._actors",
        "policy._actors = {}",
        "self._env.step()",
        "getattr(mask, '_version', 0)",
        "vars(env)['_env']",
        "vars(env).get('_env')",
        "from torchspecs.policy.hook import _helper",
        "import ray._private.ray_constants",
        "from torch._C import Graph",
    ],
)
def test_each_way_to_reach_a_private_name_is_caught(line):
    owner = "def _helper(self): self._actors = {}"
    sources = {Path("losses/new.py"): line, Path("policies/base.py"): owner}
    assert len(foreign_private_names(sources)) == 1
    assert foreign_private_names({Path("_compat/new.py"): line}) == []


def test_only_compat_looks_at_the_call_stack_and_nothing_imports_mock():
    for path, text in read_source().items():
        assert "unittest" not in text, path
        if not may_use_internals(path):
            words = ("_getframe", "currentframe", "inspect.stack", "extract_stack")
            assert not [word for word in words if word in text], path
