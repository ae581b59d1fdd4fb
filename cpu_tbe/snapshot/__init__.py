"""What is on disk: snapshot folders, their manifests and tensor files, and deltas."""
