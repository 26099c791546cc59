"""AWQ and GPTQ on both servers. SGLang's code for them comes from vLLM's, so one model serves."""
