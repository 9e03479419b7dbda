"""HetRL's own engine, on PyTorch and transformers."""
