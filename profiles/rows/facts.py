"""The models and networks that rows name."""

from pathlib import Path
from typing import Any

from hetrl.catalog.gpus import find_gpu
from hetrl.cost.constants import FABRIC_EFFICIENCY
from rows.table import BUNDLED, Row, read_table

# Where a source does not state its network: one NIC a GPU, as in the vendor's own servers of that generation.
_NIC_GBPS_A_GPU = {"volta": 100, "turing": 100, "ampere": 200}
_RECENT_NIC_GBPS_A_GPU = 400
_BARE_NAMES = {"H100": "H100-SXM", "A100": "A100-SXM-80GB", "H20": "H20-96GB"}


class Facts:
    """From the bundled tables, and over them those of `folder`."""

    def __init__(self, folder: Path) -> None:
        folders = (BUNDLED, folder)
        self._models = {row["model"]: row for place in folders for row in read_table(place, "models")}
        self._links = [row for place in folders for row in read_table(place, "collectives")]

    def model(self, name: str) -> dict[str, Any] | str:
        """As the keys of a config. A name that no table has is left to the catalog."""
        if not (row := self._models.get(name)):
            return name
        hidden, heads, gated = row.count("hidden_size"), row.count("heads"), row.flag("gated_ffn")
        keys = {
            "model_type": "qwen3_moe" if row["experts"] else "llama" if gated else "starcoder2",
            "num_hidden_layers": row.count("layers"),
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": row.count("kv_heads", heads),
            "head_dim": row.count("head_size", hidden // heads),
            "intermediate_size": row.count("ffn_size", 4 * hidden),
            "vocab_size": row.count("vocab_size"),
            "tie_word_embeddings": bool(row.flag("tied_embeddings")),
            "sliding_window": None,
        }
        if row["experts"]:
            keys["num_experts"] = row.count("experts")
            keys["num_experts_per_tok"] = row.count("experts_per_token")
            keys["moe_intermediate_size"] = row.count("expert_ffn_size")
        return keys

    def gpu(self, name: str) -> str:
        """A bare name is the SXM part."""
        return _BARE_NAMES.get(name) or find_gpu(name).name

    def nic_gbps(self, row: Row, gpu: str, gpus: int) -> float:
        """As the row states it, or as its source measured it, or else as is usual."""
        for stated in filter(None, row["inter_node_gbit_s"].split(";")):
            figure, _, applies_to = stated.strip().partition(" (")
            if gpu.startswith(applies_to.partition(" ")[0]):
                return Row({"inter_node_gbit_s": figure}).needed("inter_node_gbit_s")
        if "NVL72" in row["gpu_stated"]:  # a rack whose nodes are joined by NVLink
            return 8 * gpus * FABRIC_EFFICIENCY * find_gpu(gpu).link_gbyte_s
        measured = [
            8 * link.needed("peak_gbyte_s")
            for link in self._links
            if (link.source, link["gpu_match"], link["link"]) == (row.source, gpu, "between nodes")
        ]
        return max(
            measured, default=gpus * _NIC_GBPS_A_GPU.get(find_gpu(gpu).architecture, _RECENT_NIC_GBPS_A_GPU)
        )
