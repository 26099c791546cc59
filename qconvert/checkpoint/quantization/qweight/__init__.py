"""AWQ, GPTQ and AutoRound, which all store integers as `qweight`, `qzeros` and `scales`."""
