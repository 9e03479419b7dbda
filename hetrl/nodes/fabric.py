"""A node's RDMA network. NCCL uses one wherever it finds one, even to a peer that is not on it."""

from pathlib import Path

_DEVICES = Path("/sys/class/infiniband")


def rdma_kind(devices: Path = _DEVICES) -> str:
    """The link layers of this machine's active RDMA ports, as in `InfiniBand`; empty if it has none."""
    active = (port for port in devices.glob("*/ports/*") if "ACTIVE" in (port / "state").read_text())
    return " and ".join(sorted({(port / "link_layer").read_text().strip() for port in active}))
