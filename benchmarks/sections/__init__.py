"""Each module is a section: a one-line docstring, and `run(bench: Bench) -> Iterator[Result]`."""
