"""A model that is ready to run: its files, its text and its runner, put together."""
