"""GGUF files, presented as transformers would hold the same model."""
