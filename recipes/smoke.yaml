# A small real model in the three main schemes: a few minutes on two cores.
format: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
scheme: [fp8-dynamic, int8, nvfp4]
target: [sm120]
method: nearest
samples: 12
verify: {max_kl: 0.6, samples: 4}
