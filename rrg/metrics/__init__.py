"""Text metrics, labelers, clinical scores and RadCliQ."""
