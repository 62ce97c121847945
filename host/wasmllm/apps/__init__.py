"""From manifests to apps that the HTTP host can serve, each with exactly what it was granted."""
