<?xml version='1.0' encoding='utf-8'?>
<testsuites tests="2" failures="0" errors="0">
  <testsuite name="qconvert" tests="2" failures="0" errors="0">
    <testcase classname="qconvert" name="source-fp8-dynamic-sm120">
      <system-out>kernels: emulation by qconvert's CPU kernels (fp8)
perplexity: 310.181
tokens: 1856
reference_perplexity: 312.19
perplexity_ratio: 0.993564
kl_mean: 0.000253629
kl_median: 0.000232245
kl_p99: 0.000593151
kl_max: 0.000757327
top1_agreement: 0.952586
confident_tokens: 0
sure_tokens: 0
flipped_tokens: 0
kl_stderr: 2.28336e-05
samples: 7
fp16_headroom: 12939.1
noise_floor_kl: 2.6954e-06</system-out>
    </testcase>
    <testcase classname="qconvert" name="checkpoint-verify">
      <system-out>kernels: emulation by qconvert's CPU kernels (fp8)
perplexity: 307.276
tokens: 340
reference_perplexity: 309.076
perplexity_ratio: 0.994176
kl_mean: 0.000279546
kl_median: 0.000254737
kl_p99: 0.000602193
kl_max: 0.000740631
top1_agreement: 0.935294
confident_tokens: 0
sure_tokens: 0
flipped_tokens: 0
kl_stderr: 4.00812e-05
samples: 4
fp16_headroom: 12939.1
noise_floor_kl: 2.81484e-06</system-out>
    </testcase>
  </testsuite>
</testsuites>