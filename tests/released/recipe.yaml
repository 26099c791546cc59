defaults: {verify: {max_kl: 0.5, min_top1: 10%}}
jobs:
  - {model: source, scheme: fp8-dynamic, target: sm120, method: nearest, samples: 4, seq_len: 64}
  - {checkpoint: checkpoint, reference: source, verify: {data: chats.jsonl, samples: 4}}
