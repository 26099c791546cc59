"""The code that comes with a tiny model, in the style of those written for transformers 4.

It has names of its own, computes attention itself, returns tuples, and lists its experts.
"""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast


class OwnConfig(PretrainedConfig):
    model_type = "own"

    def __init__(self, n_routed_experts=0, **settings):
        self.n_routed_experts = n_routed_experts
        super().__init__(**settings)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads, hidden = config.num_attention_heads, config.hidden_size
        self.wqkv, self.wo = nn.Linear(hidden, 3 * hidden, False), nn.Linear(hidden, hidden, False)

    def forward(self, x, mask):
        q, k, v = self.wqkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.shape[-1] ** 0.5 + mask
        weights = scores.softmax(-1, dtype=torch.float32).to(x.dtype)
        return self.wo((weights @ v).transpose(1, 2).flatten(2)), None


class FeedForward(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.w1, self.w3 = nn.Linear(hidden, width, False), nn.Linear(hidden, width, False)
        self.w2 = nn.Linear(width, hidden, False)

    def forward(self, x):
        return self.w2(nn.functional.silu(self.w1(x)) * self.w3(x))


class Gate(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(config.n_routed_experts, config.hidden_size))

    def forward(self, x):
        scores = nn.functional.linear(x.float(), self.weight.float()).softmax(-1)
        return scores[:, :-1].topk(2)  # the last expert is never chosen


class Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        sizes = config.hidden_size, config.moe_intermediate_size
        self.experts = nn.ModuleList(FeedForward(*sizes) for _ in range(config.n_routed_experts))
        self.gate, self.shared_experts = Gate(config), FeedForward(*sizes)

    def forward(self, states):
        x = states.flatten(0, 1)
        return self.infer(x, *self.gate(x)).view_as(states) + self.shared_experts(states)

    @torch.no_grad()
    def infer(self, x, weights, chosen):
        order = chosen.view(-1).argsort()
        counts = chosen.view(-1).bincount(minlength=len(self.experts)).cpu().numpy()
        parts = x[order // 2].split(counts.tolist())
        outputs = torch.cat(
            [expert(part) for expert, part in zip(self.experts, parts, strict=True)]
        )
        placed = torch.empty_like(outputs)
        placed[order] = outputs
        return (placed.view(len(x), 2, -1) * weights[..., None]).sum(1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, config, number):
        super().__init__()
        hidden, is_sparse = config.hidden_size, config.n_routed_experts and number
        self.attention_norm, self.ffn_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        self.attention = Attention(config)
        self.ffn = Mixture(config) if is_sparse else FeedForward(hidden, config.intermediate_size)

    def forward(self, hidden_states, attention_mask=None):
        x = hidden_states + self.attention(self.attention_norm(hidden_states), attention_mask)[0]
        return (x + self.ffn(self.ffn_norm(x)),)


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.h = nn.ModuleList(Layer(config, x) for x in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size)

    def forward(self, input_ids):
        x, length = self.tok_embeddings(input_ids), input_ids.shape[1]
        mask = torch.full((length, length), -torch.inf).triu(1).to(x)
        for layer in self.h:
            x = layer(x, attention_mask=mask)[0]
        return BaseModelOutputWithPast(last_hidden_state=self.norm(x))


class OwnForCausalLM(PreTrainedModel):
    config_class = OwnConfig
    base_model_prefix = "transformer"

    def __init__(self, config):
        super().__init__(config)
        self.transformer = OwnModel(config)
        self.output = nn.Linear(config.hidden_size, config.vocab_size, False)

    def forward(self, input_ids=None, use_cache=None):
        return CausalLMOutputWithPast(logits=self.output(self.transformer(input_ids)[0]))
