"""Cluster specs from what other tools printed: nvidia-smi, nccl-tests, iperf3 and Ray."""
