import torch
from torch import nn

from rerank_ray.model.layer_replacement import ReplacementLayerNorm, ReplacementLinear, replace_layers


def make_replacement(layer):
    replacement_class = {nn.Linear: ReplacementLinear, nn.LayerNorm: ReplacementLayerNorm}.get(type(layer))
    return replacement_class.from_layer(layer) if replacement_class else None


def test_replacement_keeps_parameters_mode_and_random_state():
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.LayerNorm(8, eps=0.5, bias=False), nn.Linear(8, 2)).eval()
    inputs = torch.randn(3, 4)
    expected_outputs = model(inputs)
    expected_parameters = [(name, id(parameter)) for name, parameter in model.named_parameters()]
    expected_random_state = torch.get_rng_state()

    replace_layers(model, make_replacement)
    assert [type(layer) for layer in model] == [ReplacementLinear, ReplacementLayerNorm, ReplacementLinear]
    assert [(name, id(parameter)) for name, parameter in model.named_parameters()] == expected_parameters
    assert not any(layer.training for layer in model)
    assert torch.equal(torch.get_rng_state(), expected_random_state)
    assert torch.equal(model(inputs), expected_outputs)


def test_layer_with_two_names_gets_one_replacement():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(layer, layer)
    replace_layers(model, make_replacement)
    assert type(model[1]) is ReplacementLinear
    assert model[0] is model[1]
