"""A model whose forward reads attributes that are neither numbers, weights nor buffers."""

import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from cachekit.model import foreign
from tests import zoo

ATTRIBUTE_CHANGES = {
    "function": lambda mlp: setattr(mlp, "activation", torch.tanh),
    "tensor": lambda mlp: setattr(mlp, "gain", torch.full((1,), 9.0)),
    "tuple": lambda mlp: setattr(mlp, "limits", (0.0, 0.001)),
    "list": lambda mlp: mlp.factors["all"].__setitem__(0, 9.0),
}


class TunedMLP(LlamaMLP):
    def forward(self, x):
        hidden = (self.activation(self.gate_proj(x)) * self.up_proj(x)).clamp(*self.limits)
        return self.down_proj(hidden) * self.gain * self.factors["all"][0]


def with_attributes(monkeypatch):
    monkeypatch.setattr(foreign, "_SAFE", (*foreign._SAFE, __name__))  # as if transformers had this class
    model = zoo.tiny_model("llama")
    for layer in model.model.layers:
        layer.mlp.__class__ = TunedMLP
        vars(layer.mlp).update(activation=torch.sin, gain=torch.ones(1), limits=(-9.0, 9.0), factors={"all": [1.0]})
    return model
