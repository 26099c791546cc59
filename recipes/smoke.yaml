# yaml-language-server: $schema=../docs/recipe.schema.json
# Two small real models: a few minutes on two cores. qconvert's own CI runs this.
format: 1
target: sm120
method: nearest
jobs:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    scheme: [fp8-dynamic, int8, nvfp4]
    samples: 8
    seq_len: 256
    verify: {max_kl: 0.6, min_top1: 0.55, samples: 4, seq_len: 192}
  - model: HuggingFaceTB/SmolVLM-256M-Instruct
    scheme: fp8-dynamic
    samples: 4
    seq_len: 128
    verify: {max_kl: 0.15, max_size: 420MB, samples: 2, seq_len: 128}
