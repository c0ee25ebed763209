"""torch's private names stand in one file, and each can go missing."""

import ast
import pkgutil
import runpy
from pathlib import Path

import pytest
import torch

from kfac_gru import _torch

from . import loops

ROOT = Path(__file__).parents[1]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_file_uses_a_private_name_that_is_not_ours():
    files = [
        f for top in ("kfac_gru", "kernels", "distributed") for f in ROOT.glob(f"{top}/**/*.py")
    ]
    files.remove(ROOT / "kfac_gru/_torch.py")
    ours, used = {"_replace", "_asdict", "_fields", "_make"}, {}  # Those of a named tuple.
    for file, node in ((f, node) for f in files for node in ast.walk(ast.parse(f.read_text()))):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                ours.add(name)
            case ast.Attribute(_, name, ast.Store()):
                ours.add(name)
            case ast.Attribute(_, name) if is_private(name):
                used[name] = file.name
            case ast.ImportFrom(str(module), names) if module.startswith("torch"):
                parts = [*module.split("."), *(alias.name for alias in names)]
                assert not any(map(is_private, parts)), file
    assert {name: file for name, file in used.items() if name not in ours} == {}


def test_this_torch_has_them_all(monkeypatch):
    resolve, asked = pkgutil.resolve_name, []
    monkeypatch.setattr(pkgutil, "resolve_name", asked.append)
    runpy.run_path(_torch.__file__)
    assert len(asked) > 15
    assert all(callable(resolve(name)) for name in asked)


def test_this_torch_s_nodes_are_known_by_their_names():
    w = torch.ones(2, 2, requires_grad=True)
    moved = w.t(), w.mT, w.view(4), w[None], w[:1], w[0], w.split(1)[0], w.unbind()[0]
    moved += w.permute(1, 0), w.expand(2, 2, 2), torch.cat([w, w]), torch.stack([w, w])
    mixed = w @ w, w.addmm(w, w), w[None].bmm(w[None]), w[torch.tensor([0])]
    for tensors, nature in ((moved, "moving"), (mixed, "mixing"), ([w.exp()], "other")):
        assert {_torch.nature(tensor.grad_fn) for tensor in tensors} == {nature}
    assert _torch.is_product_by_entry((w * w).grad_fn)
    assert _torch.is_cudnn_node(type(torch._C._functions.CudnnRnnBackward0.__name__, (), {})())


@pytest.fixture
def bare(monkeypatch):
    """The file's names under a torch that has none of the private ones."""

    def refuse(name):
        raise AttributeError(name)

    with monkeypatch.context() as patch:
        patch.setattr(pkgutil, "resolve_name", refuse)
        return runpy.run_path(_torch.__file__)


def test_a_name_with_no_fallback_is_reported_with_the_version(bare):
    for call in (bare["backward_id"], lambda: bare["version"](object())):
        with pytest.raises(ImportError, match=r"needs \S+\._\w+, which torch") as error:
            call()
        assert torch.__version__ in str(error.value)


def test_the_fallbacks_train_to_the_same_weights(bare, monkeypatch):
    expected = loops.trained(steps=8)
    lists = "each_norm", "each_copy_", "each_div_"
    for name in (*lists, "has_storage", "is_lazy_zero", "graph_is_retained", "CompiledModule"):
        monkeypatch.setattr(_torch, name, bare[name])
    loops.assert_same(loops.trained(steps=8), expected)
