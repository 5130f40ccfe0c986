"""A small engine whose loaders are given by each test. A fresh load by plain PyTorch judges every update."""

import pt2kit
import torch
from harness import bits
from pt2kit.serve._rank import Rank
from pt2kit.serve._settings import Version, open_version
from torch import nn


class Layer(nn.Module):
    """Holds one parameter. `load(parameter, weights)` fills it from the layer's weights, by their last names."""

    def __init__(self, shape, load, dtype=torch.float32):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)
        self.load = load

    def forward(self):
        pass


class Model(nn.ModuleDict):
    def load_weights(self, weights):
        by_layer = {}
        for name, tensor in weights:
            layer, _, leaf = name.partition(".")
            by_layer.setdefault(layer, {})[leaf] = tensor
        for layer in self.keys() & by_layer.keys():
            self[layer].load(self[layer], **by_layer[layer])


class Engine:
    def __init__(self, build, channel="channel", **rules):
        self.build, self.reloads = build, 0
        self.rank = Rank(Version(**open_version(channel)[1]["channel"]), rules, self)
        with self.rank.loading():
            self.model = Model(build())
            self.model.load_weights(self.rank.tensors(model_ties_head=False))
        self.rank.attach(watches_forward=True)

    def models(self):
        return [self.model]

    def run_forward(self):
        with torch.inference_mode():
            for layer in self.model.values():
                layer()

    def reload(self, weights, layers):
        self.reloads += 1
        self.model.load_weights(weights)

    def wait_for_device(self):
        pass

    def reloaded(self):
        return self.rank.answer("check", 0)["reloaded"]

    def update(self):
        self.rank.commit(self.rank.prepare(None))

    def assert_is_fresh(self, state):
        fresh = Model(self.build())
        fresh.load_weights((name, tensor.clone()) for name, tensor in state.items())
        for name, layer in fresh.items():
            layer()
            own = tensors_of(self.model[name])
            for key, tensor in tensors_of(layer).items():
                assert bits(own[key]) == bits(tensor), f"{name}.{key}"


def tensors_of(layer):
    return {key: value for key, value in (vars(layer) | layer._parameters).items() if isinstance(value, torch.Tensor)}


def follow_steps(build, state, steps=2):
    """Publishes `state` and some changed versions, and checks the engine against a fresh one at each."""
    publisher = pt2kit.Publisher("channel")
    publisher.publish(state)
    engine = Engine(build)
    engine.assert_is_fresh(state)
    for _ in range(steps):
        state = {name: changed(tensor) for name, tensor in state.items()}
        publisher.publish(state)
        engine.update()
        engine.assert_is_fresh(state)
    return engine


def changed(tensor):
    is_changed = torch.rand(tensor.shape) < (0.3 if tensor.numel() > 20 else 1)
    return torch.where(is_changed, torch.randn(tensor.shape), tensor.float()).to(tensor.dtype)
