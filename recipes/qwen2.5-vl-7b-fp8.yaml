# yaml-language-server: $schema=../docs/recipe.schema.json
format: 1
model: Qwen/Qwen2.5-VL-7B-Instruct
scheme: fp8-dynamic
kv_cache: fp8  # e4m3, calibrated on images too: an e5m2 cache makes this model misread them
verify: {max_kl: 0.1}
jobs:
  - target: sm89
  - target: gfx942
    tp: 2
    quantize_vision: true  # pads the tower's MLP, whose half of 3420 the kernel refuses
