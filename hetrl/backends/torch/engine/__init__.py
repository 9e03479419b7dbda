"""The `torch` engine: one process for each GPU of a plan. It needs no Ray. Start at `gpu_worker.py`."""
