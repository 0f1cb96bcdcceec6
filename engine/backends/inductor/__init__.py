"""The backend for a model under `torch.compile`, whose sites are regions of its launches."""
