"""llmcompressor as the engine, between our plan and our writer."""
