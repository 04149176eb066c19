"""The rules of docs/architecture.md, read from the source. Each is also shown to fail on a planted fault."""

import ast
import functools
import graphlib
import importlib.util
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TREE = {path.relative_to(ROOT).as_posix(): path.read_text() for path in ROOT.glob("surgery/**/*.py")}

LAYERS = ("runtime", "decoders", "families", "engine", "ops", "cuda")  # each may import those after it
COMMANDS = ("cli", "generate", "verify", "quantize")
FREE_OF_HOSTS = ("engine", "ops", "cuda")
HOSTS = ("diffusers", "accelerate", "peft")

# Where a family may be named outside its own file, and a text that each such line holds.
NAMES_A_FAMILY = {
    "surgery/options.py": "TRTLLM_FLUX_FUSED_MLP_GELU",  # a released environment variable
    "surgery/decoders/__init__.py": "AutoencoderKL",  # the VAEs' classes
    "surgery/checkpoint/model/version1.py": "",  # any line: it describes format version 1
}

TORCH_PRIVATE, DIFFUSERS_PRIVATE = "surgery/torch_private.py", "surgery/runtime/diffusers_private.py"
# These begin with an underscore, but are documented by namedtuple and ctypes, or are ours.
NOT_PRIVATE = {"_replace", "_make", "_fields", "_asdict", "_type_", "_surgery", "_binding"}
# `checkpoint` cannot import from `runtime`, and must know which linears a class keeps in FP32.
ALSO_PRIVATE = {"surgery/checkpoint/model/from_class.py": {"_keep_in_fp32_modules"}}


def module_name(path):
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def folder_of(name):
    """Of a dotted name in the package; empty for the package itself and for other packages."""
    package, folder, *_ = f"{name}.".split(".")
    return folder if package == "surgery" else ""


@functools.cache
def nodes(source):
    """All that can run, so not the body of `if TYPE_CHECKING`."""
    found = [ast.parse(source)]
    for node in found:
        for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
        found += node.orelse if for_types else ast.iter_child_nodes(node)
    return found


def imports(path, source):
    """The dotted name of everything that a file imports, at its top or in a function."""
    package = path.rpartition("/")[0].replace("/", ".")
    for node in nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def may_import(folder, name):
    target = folder_of(name)
    if folder in (*COMMANDS, "__main__") or target == folder:
        return True
    if target == "checkpoint":
        descriptors = f"{name}.".startswith("surgery.checkpoint.descriptors.")
        return folder == "runtime" or (folder in LAYERS and descriptors)
    if target in LAYERS:
        return folder in LAYERS[: LAYERS.index(target)]
    return target not in COMMANDS


def wrong_way_imports(tree):
    return [
        f"{path} imports {name}"
        for path, source in tree.items()
        for name in imports(path, source)
        if not may_import(folder_of(module_name(path)), name)
    ]


def cycles(tree):
    modules, graph = set(map(module_name, tree)), {}
    for path, source in tree.items():
        homes = {name if name in modules else name.rpartition(".")[0] for name in imports(path, source)}
        graph[module_name(path)] = homes & modules
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [" <- ".join(error.args[1])]
    return []


def host_imports(tree):
    return [
        f"{path} imports {name}"
        for path, source in tree.items()
        if folder_of(module_name(path)) in FREE_OF_HOSTS
        for name in imports(path, source)
        if name.partition(".")[0] in HOSTS
    ]


def named_families(tree):
    families = {Path(path).stem for path in tree if path.startswith("surgery/families/")} - {"__init__"}
    return [
        f"{path}:{number}: {line.strip()}"
        for path, source in tree.items()
        if not path.startswith("surgery/families/")
        for number, line in enumerate(source.splitlines(), 1)
        if families & words(line) and not (path in NAMES_A_FAMILY and NAMES_A_FAMILY[path] in line)
    ]


def words(line):
    """Names count by their parts, so that "AutoencoderKLWan" holds "wan" and "wanted" does not."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", line)}


def private_names(path, source):
    """Those that a file imports, or reads as an attribute or a string. Its own classes' are left out."""
    found = {part for name in imports(path, source) for part in name.split(".")}
    for node in nodes(source):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            found.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            found |= {name.value for name in node.args[1:2] if isinstance(name, ast.Constant)}
    return set(filter(is_private, found))


def is_private(name):
    return isinstance(name, str) and bool(re.fullmatch(r"_[^\W_]\w*", name)) and name not in NOT_PRIVATE


def spelled_names(source):
    """Every private name in a file's code, whoever owns it: `self._modules`, `def _apply`, `"_hf_hook"`."""
    fields = ("attr", "name", "id", "value")
    return set(filter(is_private, (getattr(node, field, None) for node in nodes(source) for field in fields)))


def stray_private_names(tree):
    """Elsewhere no object's private names are read. The two files do not hold each other's."""
    homes = {home: spelled_names(tree[home]) for home in (TORCH_PRIVATE, DIFFUSERS_PRIVATE)}
    faults = []
    for path, source in tree.items():
        found = set() if path in homes else private_names(path, source)
        for home, names in homes.items():
            if path != home:
                found |= names & spelled_names(source) - plain_functions(source)
        faults += [f"{path} uses {name}" for name in sorted(found - ALSO_PRIVATE.get(path, set()))]
    return faults


def plain_functions(source):
    """These override nothing, whatever their names."""
    return {node.name for node in nodes(source)[0].body if isinstance(node, ast.FunctionDef)}


def unlisted_packages(tree):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages = {path.rpartition("/")[0].replace("/", ".") for path in tree}
    return sorted((packages | set(listed["package-dir"])) ^ set(listed["packages"]))


# For each rule: a file under surgery/, and a line whose addition breaks the rule.
PLANTED = {
    wrong_way_imports: [
        ("engine/run.py", "from surgery.runtime import hooks"),
        ("engine/run.py", "from surgery import families"),
        ("cuda/launch.py", "def late():\n    import surgery.ops.norm"),
        ("ops/gemm/__init__.py", "from ...engine import run"),
        ("families/__init__.py", "from surgery.checkpoint import convert"),
        ("checkpoint/plan.py", "from surgery.cuda import driver"),
        ("runtime/swap.py", "from surgery.verify import sites"),
        ("formats.py", "from surgery.ops import store"),
    ],
    cycles: [
        ("engine/linear.py", "from surgery.engine.run import Run"),
        ("cuda/driver.py", "def late():\n    from surgery.cuda import prepared"),
    ],
    host_imports: [
        ("engine/lora.py", "from peft.tuners import lora"),
        ("ops/norm.py", "def late():\n    import diffusers"),
    ],
    named_families: [
        ("runtime/swap.py", "# as in FLUX.1"),
        ("runtime/loading.py", "VAE = 'AutoencoderKLWan'"),
        ("options.py", "is_wan = True"),
    ],
    stray_private_names: [
        ("ops/norm.py", "torch._C._get_tracing_state()"),
        ("ops/norm.py", "from torch._dynamo import disable"),
        ("runtime/lora.py", "getattr(layer, '_active_adapter')"),
        ("runtime/hooks.py", "vars(module)['_hf_hook']"),
        ("runtime/linear.py", "class Own(nn.Module):\n    def _apply(self, fn): ..."),
        ("runtime/diffusers_private.py", "module._forward_hooks"),
    ],
    unlisted_packages: [("hosts/__init__.py", "")],
}


@pytest.mark.parametrize("rule", PLANTED)
def test_the_package_keeps_the_rule(rule):
    assert rule(TREE) == []


@pytest.mark.parametrize(("rule", "file", "line"), [(r, *fault) for r in PLANTED for fault in PLANTED[r]])
def test_a_planted_fault_is_found(rule, file, line):
    path = f"surgery/{file}"
    assert set(rule(TREE | {path: f"{TREE.get(path, '')}\n{line}\n"})) - set(rule(TREE))


def test_every_folder_has_a_place_in_the_order():
    folders = {path.split("/")[1] for path in TREE if path.count("/") > 1}
    assert folders == {*LAYERS, *COMMANDS, "checkpoint"}


def test_the_engine_loads_no_host():
    pytest.importorskip("triton")
    modules = [name for name in map(module_name, TREE) if folder_of(name) in FREE_OF_HOSTS]
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.split())
    assert "surgery.engine.run" in loaded
    assert loaded.isdisjoint(HOSTS)
