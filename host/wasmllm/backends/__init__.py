"""Where models run: local worker processes, remote servers or Ray Serve."""
