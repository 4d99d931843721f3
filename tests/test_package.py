import ast
import graphlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = """
    errors allocator interrupts children storage codecs tar metadata tasks torch_free_api order distributed domain
    pipeline stages sources integrations datasets executors loader integrations.transformers api jax cli __main__
""".split()  # noqa: SIM905


def build_import_graph():
    """Return, for each module of the package, the package modules that it imports, including lazily."""
    imports_by_module = {}
    for path in (ROOT / "streamshard").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        targets = {
            target for node in nodes for alias in node.names for target in (node.module, f"{node.module}.{alias.name}")
        }
        imports_by_module[name] = targets
    del imports_by_module["streamshard.__init__"]
    return {name: targets & imports_by_module.keys() for name, targets in imports_by_module.items()}


def test_imports_follow_the_layer_order_and_have_no_cycle():
    graph = build_import_graph()
    paths = {name: name.removeprefix("streamshard.") for name in graph}
    layer = {name: LAYERS.index(path if path in LAYERS else path.split(".")[0]) for name, path in paths.items()}
    assert [(name, target) for name in graph for target in graph[name] if layer[target] > layer[name]] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 50


TRAINING_SCRIPT = """
import pathlib, subprocess, sys
import streamshard as ss

home = pathlib.Path(ss.__file__).parent
assert home.parent.name == "installed" and (home / "py.typed").exists()
with ss.ShardWriter("data/%d.tar", maxcount=30) as sink:
    for n in range(100):
        sink.write({"__key__": str(n), "json": [n / 100], "cls": int(n >= 50)})
assert "torch" not in sys.modules
subprocess.run([home.parent / "bin" / "streamshard", "view", "data", "--output", "data.html"], check=True)

import torch

model = torch.nn.Linear(1, 2)
optimizer = torch.optim.Adam(model.parameters(), 0.2)
loader = ss.WebLoader(ss.WebDataset("data").shuffle(10).decode().to_tuple("json", "cls"), 10, num_workers=1)
for epoch in range(5):
    for (inputs,), labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs.float()[:, None]), labels).backward()
        optimizer.step()
assert model(torch.tensor([[0.1], [0.9]])).argmax(1).tolist() == [0, 1]
"""


def test_wheel_built_from_git_url_writes_shards_and_trains(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "streamshard", source / "streamshard", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "test"]):
        subprocess.run(["git", *arguments], cwd=source, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "installed", f"git+{source.as_uri()}"], check=True)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "installed")}
    subprocess.run([sys.executable, "-c", TRAINING_SCRIPT], cwd=tmp_path, env=environment, check=True)
