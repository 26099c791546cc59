"""A checkpoint's logits, as `verify` computes them."""

import torch

from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.contents import read_contents
from qconvert.kernels import cpu
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.weights import Serving, stored_weights
from qconvert.servers.vllm.versions import NEWEST


def served_logits(folder, sample, dtype):
    contents = read_contents(open_checkpoint(folder))
    serving = Serving(target=None, server=NEWEST, tp=1, cache=None)
    weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, serving)
    model = Model(weights, dtype, Machine((torch.device("cpu"),), cpu.linear))
    (final,) = final_states(model, [sample], "Running")
    return model.logits(final)
