"""Where the processes of a group meet. PyTorch's TCP store would look each peer up in DNS."""

from pathlib import Path

import ray
from torch.distributed import FileStore


def file_store(name):
    """Every node is on this machine, so they share Ray's folder."""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name())
    return FileStore(str(folder / f"rendezvous-{context.get_job_id()}-{name}"))
