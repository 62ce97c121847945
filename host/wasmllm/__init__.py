"""LLM inference and embeddings for sandboxed WebAssembly components."""
