import json
import math
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch

from kfac_gru.compare import _formats, _tasks
from kfac_gru.compare._batches import stream
from kfac_gru.compare._files import SOURCES, Source, digest, read_source, read_text

CHORALES = json.dumps({"train": [[[21, 108], [], [60]]] * 2, "valid": [[[60]] * 3, [[62]] * 5]})
TABLE = "date,a,b\n" + "".join(f"day {i},{i},{i % 7}\n" for i in range(200))
UTTERANCES = "# about @data\n@dimensions 2\n@data\n1,2,3:4,5,6:2\n7,8:9,0:1\n"
CONTENTS = {
    "text": "abcdefg" * 100,
    "chorales": CHORALES,
    "etth1": TABLE,
    "vowels-train": UTTERANCES,
    "vowels-test": UTTERANCES,
}


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A data folder of small files that stand in for the published ones."""
    for name, content in CONTENTS.items():
        (tmp_path / name).write_text(content)
        monkeypatch.setitem(SOURCES, name, Source(name, "unused", digest(content)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture
def served(data, monkeypatch):
    """The same folder, with a server of its own as the address of etth1."""
    handler = partial(SimpleHTTPRequestHandler, directory=data)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/etth1"
        monkeypatch.setitem(SOURCES, "etth1", Source("etth1", url, digest(TABLE)))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield data
        server.shutdown()


def test_parsers():
    roll = _formats.piano_rolls(CHORALES, "train")[0]
    assert roll.nonzero().tolist() == [[0, 0], [0, 87], [2, 39]]
    assert _formats.readings(TABLE)[9].tolist() == [9, 2]
    series, labels = _formats.utterances(UTTERANCES)
    assert (series[0].tolist(), labels.tolist()) == ([[1, 4], [2, 5], [3, 6]], [1, 0])


@pytest.mark.parametrize("cell", ["gru", "lstm", "rnn"])
@pytest.mark.parametrize("name", _tasks.HIDDEN)
def test_every_parameter_gets_a_gradient(name, cell, data):
    task = _tasks.load(name, data, cell=cell, hidden=4, layers=2)
    model = task.model()
    assert (model.rnn.mode[:3], model.rnn.hidden_size) == (cell.upper()[:3], 4)
    task.loss(model, next(stream(task, seed=0))).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())
    assert task.loss(model, task.validation[0]).isfinite()


def test_chorale_loss_ignores_padding(data):
    task = _tasks.load("chorales", data)
    loss = task.loss(torch.zeros_like, task.validation[0])
    assert task.validation[0][1].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert loss.item() == pytest.approx(88 * math.log(2))


def test_last_tenth_of_a_text_is_held_out():
    task = _tasks.load("text", text="a" * 900 + "b" * 100)
    assert not any(batch.any() for batch in task.batches(torch.Generator()))
    assert task.validation[0].all()


def test_adding_target_is_the_sum_of_two_marked_values():
    inputs, target = _tasks.load("adding").validation[0]
    values, marks = inputs.unbind(-1)
    torch.testing.assert_close(values[marks == 1].view(-1, 2).sum(1), target[:, 0])


def test_download_is_checked_then_cached(served):
    data = served
    (data / "etth1").write_text("something else")
    with pytest.raises(ValueError, match=r"download from .* wrong SHA-256"):
        read_source(SOURCES["etth1"], None)
    with pytest.raises(ValueError, match="wrong SHA-256"):
        read_source(SOURCES["etth1"], data)
    (data / "etth1").unlink()
    with pytest.raises(ValueError, match=r"cannot download .* pass --data"):
        read_source(SOURCES["etth1"], None)
    (data / "etth1").write_text(TABLE)
    assert read_source(SOURCES["etth1"], None) == TABLE
    (data / "etth1").unlink()
    assert read_source(SOURCES["etth1"], None) == TABLE


def test_byte_order_mark_and_line_endings_do_not_change_a_text(tmp_path):
    (tmp_path / "text").write_bytes("\ufeffcafé\r\nau\rlait\n".encode())
    assert read_text(tmp_path / "text") == "café\nau\nlait\n"
