"""Places replicas with Ray, and keeps them running."""
