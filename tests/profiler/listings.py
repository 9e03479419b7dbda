"""What drivers' tools, schedulers and perftest print, in their own layouts."""

H100 = "NVIDIA H100 80GB HBM3"


def smi_table(name=H100, gpus=2, memory="1MiB / 81559MiB", mode="On", mig="Disabled"):
    rule = "+" + "-" * 40 + "+" + "-" * 24 + "+" + "-" * 22 + "+\n"
    rows = (
        f"| {i:3}  {name:29} {mode:4}|   00000000:1{i}:00.0 Off |                    0 |\n"
        f"| N/A   31C    P0            69W /  700W | {memory:>22} |      0%      Default |\n"
        f"|{'':40}|{'':24}| {mig:>20} |\n{rule}"
        for i in range(gpus)
    )
    processes = "|    0   N/A  N/A      4242      C   python                                  512MiB |\n"
    return (
        f"{rule}| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: 12.4 |\n{rule}"
        + "".join(rows)
        + processes
    )


def smi_list(name=H100, gpus=2, under=""):
    return "".join(f"GPU {i}: {name} (UUID: GPU-5f3c-{i})\n{under}" for i in range(gpus))


def smi_query(gpus=2):
    fields = (
        f"    Product Name : {H100}\n    MIG Mode\n        Current : Disabled\n"
        "    FB Memory Usage\n        Total : 81559 MiB\n    BAR1 Memory Usage\n        Total : 131072 MiB\n"
    )
    return f"Attached GPUs : {gpus}\n" + "".join(f"GPU 00000000:1{i}:00.0\n{fields}\n" for i in range(gpus))


def rocm(series="AMD Instinct MI300X OAM", gpus=2):
    fields = f"Card series: \t\t{series}", "Card model: \t\t0x74a1", "VRAM Total Memory (B): 206141652992"
    return "".join(f"GPU[{i}]\t\t: {field}\n" for field in fields for i in range(gpus))


ROCM_TABLE = """\
Device  Node  IDs              Temp        Power     Partitions
              (DID,     GUID)  (Junction)  (Socket)  (Mem, Compute, ID)
0       2     0x74a1,   28851  35.0°C      132.0W    NPS1, SPX, 0
1       3     0x74a1,   51499  36.0°C      135.0W    NPS1, SPX, 0
"""
AMD_STATIC = "".join(
    f"GPU: {i}\n    ASIC:\n        MARKET_NAME: AMD Instinct MI300X\n        DEVICE_ID: 0x74a1\n"
    "    VRAM:\n        TYPE: HBM\n        SIZE: 196592 MB\n\n"
    for i in range(2)
)


def scontrol(name, gres, state="MIXED", between="\n   "):
    fields = f"NodeName={name} Arch=x86_64", "AvailableFeatures=ib,H100,fast", f"Gres={gres}"
    return between.join([*fields, "RealMemory=512000 AllocMem=0", f"State={state} Weight=1"]) + "\n"


def kubernetes_node(name, gpus="8", product="NVIDIA-A100-SXM4-80GB", ready="True", **labels):
    own = {"nvidia.com/gpu.product": product} if product else {}
    status = {
        "allocatable": {"cpu": "96", "memory": "1048576000Ki", **({"nvidia.com/gpu": gpus} if gpus else {})},
        "conditions": [{"type": "MemoryPressure", "status": "False"}, {"type": "Ready", "status": ready}],
    }
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": own | labels},
        "status": status,
    }


DESCRIBED = """\
Name:               a
Roles:              <none>
Labels:             kubernetes.io/arch=amd64
                    nvidia.com/gpu.product=NVIDIA-A100-SXM4-80GB
Unschedulable:      false
Conditions:
  Type             Status  Reason
  ----             ------  ------
  Ready            True    KubeletReady
Capacity:
  memory:             1056964608Ki
  nvidia.com/gpu:     8
Allocatable:
  memory:             1048576000Ki
  nvidia.com/gpu:     8
"""


def perftest(*rows, unit="Gb/sec", device="mlx5_0", title="RDMA_Write BW Test"):
    lines = [f"       {title}", f" Dual-port       : OFF\t\tDevice         : {device}", "-" * 80]
    lines.append(f" #bytes     #iterations    BW peak[{unit}]    BW average[{unit}]   MsgRate[Mpps]")
    return "\n".join(
        [*lines, *(f" {size}    5000     0.00     {rate}\t\t   0.36" for size, rate in rows), ""]
    )
