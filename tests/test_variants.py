"""The layers of kfac_gru.nn against onnxruntime and against torch's own."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from kfac_gru import KFAC
from kfac_gru.nn import GRU, RNN, GRUConfig, RNNConfig

from .cases import draw_config


def onnx_forward(layer, x, lengths, h0):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    config, is_gru = layer.config, isinstance(layer, GRU)
    gates, hidden = 3 if is_gru else 1, config.hidden_size

    def tensor(name, suffix):
        missing = (
            torch.eye(hidden).repeat(gates, 1) if "weight" in name else torch.zeros(gates * hidden)
        )
        values = getattr(layer, name + suffix, missing).detach()
        if not is_gru:
            return values
        first, second, new = values.chunk(3)
        z, r = (first, second) if config.gate_order == "update_first" else (second, first)
        return torch.cat([-z if config.flip_z else z, r, new])  # 1 − σ(v) = σ(−v)

    suffixes = {"forward": ["_l0"], "reverse": ["_l0_reverse"]}.get(config.direction)
    suffixes = suffixes or ["_l0", "_l0_reverse"]
    w, r, bw, br = (
        torch.stack([tensor(name, suffix) for suffix in suffixes])
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    known = {  # ONNX's name, then its alpha and beta where it takes them.
        "sigmoid": ["Sigmoid"],
        "tanh": ["Tanh"],
        "relu": ["Relu"],
        "hard_sigmoid": ["HardSigmoid", config.hard_sigmoid_slope, 0.5],
        "leaky_relu": ["LeakyRelu", config.leaky_relu_slope],
        "none": ["Affine", 1.0, 0.0],
    }
    names = [config.update_activation, config.new_activation] if is_gru else [config.activation]
    chosen = [known[name] for name in names] * len(suffixes)
    attributes = {
        "activations": [entry[0] for entry in chosen],
        # onnxruntime's RNN reads one value for each activation, its GRU one for each that needs it.
        "activation_alpha": [[*e, 0.0][1] for e in chosen if len(e) > 1 or not is_gru] or None,
        "activation_beta": [[*e, 0.0, 0.0][2] for e in chosen if len(e) > 2 or not is_gru] or None,
        "direction": "bidirectional" if len(suffixes) == 2 else config.direction,
        "hidden_size": hidden,
        "linear_before_reset": int(config.reset_after) if is_gru else None,
    }
    inputs = {"X": x, "W": w, "R": r, "B": torch.cat([bw, br], 1), "L": lengths.int(), "H": h0}
    helper = onnx.helper
    node = helper.make_node("GRU" if is_gru else "RNN", list(inputs), ["Y", "Yh"], **attributes)
    outputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in node.output
    ]
    constants = [onnx.numpy_helper.from_array(v.numpy(), name) for name, v in inputs.items()]
    graph = helper.make_graph([node], "layer", [], outputs, constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])
    y, h_n = map(
        torch.from_numpy, runtime.InferenceSession(model.SerializeToString()).run(None, {})
    )
    return y.sum(1) if config.direction == "sum" else y.transpose(1, 2).flatten(2), h_n


@pytest.mark.parametrize("kind", ["gru_variant", "rnn_variant"])
@pytest.mark.parametrize("seed", range(40))
def test_forward_values_equal_onnxruntimes(kind, seed):
    rng = random.Random(seed)
    config = draw_config(kind, rng)
    if kind == "gru_variant":
        # ONNX has one activation for both gates, and can flip only a symmetric one.
        gate = config.update_activation
        flip = config.flip_z and "sigmoid" in gate
        config = draw_config(kind, random.Random(seed), reset_activation=gate, flip_z=flip)
    layer = (GRU if kind == "gru_variant" else RNN)(config)
    x, lengths = torch.randn(4, 3, config.input_size) / 2, torch.tensor([2, 4, 1])
    h0 = torch.randn(len(layer._all_weights), 3, config.hidden_size) / 2
    y, h_n = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), h0)
    expected = onnx_forward(layer, x, lengths, h0)
    torch.testing.assert_close((pad_packed_sequence(y)[0], h_n), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "config", "stock"), [(GRU, GRUConfig, nn.GRU), (RNN, RNNConfig, nn.RNN)]
)
def test_defaults_are_the_stock_layer(ours, config, stock):
    reference = stock(3, 4, 2, bidirectional=True)
    layer = ours(config(3, 4, num_layers=2, direction="concat"))
    layer.load_state_dict(reference.state_dict())
    x = torch.randn(5, 2, 3)
    torch.testing.assert_close(layer(x), reference(x), rtol=0, atol=0)


def test_a_variant_copies_casts_and_prints():
    layer = GRU(GRUConfig(3, 4, flip_z=True, bias="input", dtype=torch.float64))
    x = torch.randn(5, 2, 3)
    torch.testing.assert_close(copy.deepcopy(layer).float()(x)[0], layer(x.double())[0].float())
    assert list(layer.state_dict()) == ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0"]
    assert "flip_z=True" in repr(layer)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("hidden_size", 0),
        ("num_layers", 1.5),
        ("direction", "both"),
        ("bias", True),
        ("input_mode", "skip"),
        ("dropout", 1.5),
        ("dtype", torch.int32),
        ("gate_order", "zrh"),
        ("flip_z", "yes"),
        ("new_activation", "gelu"),
        ("leaky_relu_slope", float("nan")),
    ],
)
def test_an_impossible_configuration_names_its_field(field, value):
    with pytest.raises(ValueError, match=field):
        GRUConfig(**{"input_size": 3, "hidden_size": 4, field: value})


@pytest.mark.parametrize("kind", ["gru_variant", "rnn_variant"])
@pytest.mark.parametrize("seed", range(16))
def test_training_bytes_bounds_what_autograd_keeps(kind, seed):
    rng = random.Random(seed)
    if seed < 2:
        config = (GRUConfig if kind == "gru_variant" else RNNConfig)(8, 16, num_layers=1 + seed)
    else:
        config = draw_config(kind, rng, 16, num_layers=2, dropout=rng.choice([0.0, 0.2]))
    layer = (GRU if kind == "gru_variant" else RNN)(config)

    def measure(kernels):
        optimizer, kept = KFAC(layer, kernels=kernels), {}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            layer(torch.randn(20, 6, config.input_size))
        for parameter in optimizer.param_groups[0]["params"]:
            kept.pop(parameter.data_ptr(), None)
        return sum(storage.nbytes() for storage in kept.values())

    in_torch = measure(False)
    assert max(measure(True), in_torch) <= config.training_bytes(20, 6) <= 2 * in_torch
