"""The reference models: their networks, weights and training."""
