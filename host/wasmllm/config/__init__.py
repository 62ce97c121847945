"""The runtime config and application manifests."""
