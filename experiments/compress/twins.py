"""A plan's dense model in PyTorch, made of layers that Torch-Pruning can follow."""

import re
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from experiments.harness.pytorch import DEVICE
from experiments.speed.peers import resnet18
from robustlr._tree import named_leaves
from robustlr.data import PADDING, unpack
from robustlr.training import compressing

# Our name of each part of a ResNet's block or array, and PyTorch's.
_BLOCK = {"conv1": "main.0.0", "bn1": "main.0.1", "conv2": "main.2.0", "bn2": "main.2.1", "downsample": "shortcut"}
_ARRAYS = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


class Twin(nn.Module):
    """Maps the inputs of our `Network`, as a tensor, to its logits."""

    net: Any

    @property
    def head(self) -> nn.Linear:
        """The layer whose outputs must stay."""
        raise NotImplementedError

    @property
    def stream(self) -> nn.Module | None:
        """A layer as wide as a transformer's hidden states."""
        return None

    def heads(self) -> dict[nn.Module, int]:
        """The number of heads of each projection to queries, keys or values."""
        return {}

    def tie(self) -> None:
        """Shares again the arrays that pruning has given each layer a copy of."""

    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @torch.no_grad()
    def logits(self, x: Any) -> np.ndarray:
        return self.eval()(as_tensor(x)).cpu().numpy()


def as_tensor(x: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(x)).to(DEVICE)


def twin_of(plan: compressing.Plan) -> Twin:
    """It is checked to have our model's size and outputs."""
    twin: Twin
    name = plan.config.model
    family = plan.source.text and not plan.config.run and transformers.AutoConfig.from_pretrained(name).model_type
    if plan.source.built["architecture"] == "resnet18":
        twin = _ResNet(plan)
    elif family in ("distilbert", "gpt2"):
        twin = _Gpt2(name) if family == "gpt2" else _DistilBert(name)
    else:
        raise ValueError("Only a ResNet-18 and checkpoints of DistilBERT and GPT-2 have a twin in PyTorch.")
    twin.to(DEVICE).eval()
    x: Any = plan.calibration[0][:2]
    ours = plan.source.outputs(plan.network.params, plan.network.state, x)
    assert twin.size() == plan.budget.dense, "The twin has other parameters than our model."
    assert np.abs(twin.logits(x) - ours).max() <= 1e-3 * np.abs(ours).max(), "The twin's outputs are not our model's."
    return twin


class _ResNet(Twin):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, plan: compressing.Plan) -> None:
        super().__init__()
        leaves = named_leaves(plan.network.params) | named_leaves(plan.network.state)
        arrays = {path: torch.from_numpy(np.array(leaf)) for path, leaf in leaves.items()}
        for name in ("mean", "std"):
            self.register_buffer(name, arrays.pop(f"normalize/{name}"))
        self.net = resnet18()
        self.net[-1] = nn.Linear(*arrays["fc/kernel"].shape)
        axes = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}
        self.net.load_state_dict({_resnet_name(path): a.permute(axes[a.ndim]) for path, a in arrays.items()})

    @property
    def head(self) -> nn.Linear:
        return self.net[-1]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(((x - self.mean) / self.std).permute(0, 3, 1, 2))


def _resnet_name(path: str) -> str:
    first, *rest, array = path.split("/")
    if stage := re.fullmatch(r"layer(\d)", first):
        layer = [str(1 + 2 * int(stage[1]) + int(rest[0])), _BLOCK[rest[1]], *rest[2:]]
    else:
        layer = [{"conv1": "0.0", "bn1": "0.1", "fc": "13"}[first]]
    return ".".join([*layer, _ARRAYS[array]])


class _DistilBert(Twin):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.net = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)

    @property
    def head(self) -> nn.Linear:
        return self.net.classifier

    @property
    def stream(self) -> nn.Module:
        return self.net.distilbert.embeddings.LayerNorm

    def heads(self) -> dict[nn.Module, int]:
        attentions = (block.attention for block in self.net.distilbert.transformer.layer)
        return {p: p.out_features // a.attention_head_size for a in attentions for p in (a.q_lin, a.k_lin, a.v_lin)}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = unpack(x.cpu().numpy())
        return self.net(as_tensor(tokens["ids"]), as_tensor(tokens["mask"])).logits


class _Gpt2(Twin):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.net = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for block in self.net.transformer.h:
            block.attn = _CausalAttention(block.attn)
            block.mlp.c_fc, block.mlp.c_proj = (_linear(c.weight, c.bias) for c in (block.mlp.c_fc, block.mlp.c_proj))

    @property
    def head(self) -> nn.Linear:
        return self.net.lm_head

    @property
    def stream(self) -> nn.Module:
        return self.net.transformer.ln_f

    def heads(self) -> dict[nn.Module, int]:
        attentions = (block.attn for block in self.net.transformer.h)
        return {p: p.out_features // a.head_size for a in attentions for p in a.projections}

    def tie(self) -> None:
        self.head.weight = self.net.transformer.wte.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Padding is on the right, where no real token looks."""
        logits, real = self.net(x.clamp(min=0), use_cache=False).logits, x != PADDING
        return logits if real.all() else logits * real[..., None]


class _CausalAttention(nn.Module):
    """GPT-2's, with its joint projection taken apart and with any number of heads."""

    def __init__(self, joint: Any) -> None:
        super().__init__()
        self.head_size, self.scale = joint.head_dim, joint.scaling
        self.projections = nn.ModuleList(map(_linear, joint.c_attn.weight.chunk(3, 1), joint.c_attn.bias.chunk(3)))
        self.out = _linear(joint.c_proj.weight, joint.c_proj.bias)

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        q, k, v = (p(hidden_states).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for p in self.projections)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2)), None


def _linear(kernel: torch.Tensor, bias: torch.Tensor) -> nn.Linear:
    """From a kernel of `[inputs, outputs]`, as transformers' `Conv1D` holds it."""
    layer = nn.Linear(kernel.shape[0], kernel.shape[1])
    layer.load_state_dict({"weight": kernel.T, "bias": bias})
    return layer
