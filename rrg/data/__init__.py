"""Data sets and manifests to studies and batches."""
