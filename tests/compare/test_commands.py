import json
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from kfac_gru.__main__ import main

DEMO = str(Path(__file__).parents[2] / "examples" / "demo.py")


def test_compare_prints_and_saves_its_results(text_file, tmp_path, capsys):
    options = shlex.split("--optimizers kfac --seeds 1 --steps 3 --hidden 4 --format json")
    assert main(["compare", "--text", str(text_file), "--out", str(tmp_path), *options]) == 0
    printed = capsys.readouterr().out
    adamw, kfac = json.loads(printed)["rows"]
    assert (adamw["task"], adamw["optimizer"], kfac["optimizer"]) == ("text", "adamw", "kfac")
    assert adamw["loss"] == pytest.approx(min(point["loss"] for point in adamw["grid"]), rel=1e-3)
    assert (tmp_path / "results.json").read_text() == printed
    assert all((tmp_path / name).exists() for name in ("results.md", "results.csv", "text.png"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "has 0 characters"),
        (b"short", "has 5 characters"),
        ("café".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_text_gets_one_line(content, cause, tmp_path, capsys, monkeypatch):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    assert main(["compare", "--text", str(path), "--out", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line

    monkeypatch.setattr(sys, "argv", [DEMO, "--text", str(path)])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(DEMO, run_name="__main__")
    assert str(path) in stopped.value.code or stopped.value.code == line
    assert "\n" not in stopped.value.code


def test_missing_extra_is_named_before_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["compare", "adding", "--out", str(tmp_path)]) == 2
    assert 'pip install ".[plot]"' in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_demo_reports_both_optimizers(text_file, tmp_path, capsys, monkeypatch):
    plot = tmp_path / "demo.png"
    options = ["--text", str(text_file), "--steps", "2", "--out", str(plot)]
    monkeypatch.setattr(sys, "argv", [DEMO, *options])
    runpy.run_path(DEMO, run_name="__main__")
    printed = capsys.readouterr().out
    assert "| adamw " in printed
    assert "| kfac " in printed
    assert "recurrent layers: native" in printed
    assert plot.read_bytes()[1:4] == b"PNG"
