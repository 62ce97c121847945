"""WASI, in each of its versions, for guests that answer HTTP requests.

Python's resources cannot mix with those of wasmtime's own WASI, and wasi:http uses wasi:io's, so
all of it is implemented here.
"""
