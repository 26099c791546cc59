"""An llmcompressor recipe file, read and judged without importing llmcompressor."""
