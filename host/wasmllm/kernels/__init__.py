"""The arithmetic of the native runner, in C, and its binding. It knows nothing of models."""
