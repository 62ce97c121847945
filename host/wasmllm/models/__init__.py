"""Model directories, and the runners that do their arithmetic."""
