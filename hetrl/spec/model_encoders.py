"""Reads the vision and audio towers of a multimodal config."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hetrl.errors import InputError
from hetrl.spec.layers import Encoder
from hetrl.spec.model_keys import MOST_LAYERS, ConfigKeys, Sizes

_VISION = "vision_config"
TOWERS = {
    _VISION: "the vision encoder",
    "audio_config": "the audio encoder",
    "sound_config": "the audio encoder",
}

_IMAGE_TOKENS = 1024  # about a megapixel, for the attention of a tower that takes any size
_SIZES: Sizes = {
    "depth": (
        MOST_LAYERS,
        "num_hidden_layers",
        "vt_num_hidden_layers",
        "num_layers",
        "layers",
        "encoder_layers",
    ),
    "hidden_size": (2**17, "vt_hidden_size", "d_model", "width"),
    "intermediate_size": (2**20, "vt_intermediate_size", "encoder_ffn_dim"),
    "embed_dim": (2**17,),
    "mlp_ratio": (64,),
    "num_attention_heads": (4096,),
    "num_key_value_heads": (4096,),
    "head_dim": (2**14,),
    "in_channels": (64, "in_chans", "num_channels"),
    "image_size": (2**14,),
    "window_size": (2**14,),
    "patch_size": (1024,),
    "temporal_patch_size": (64,),
    "spatial_merge_size": (64, "pooling_kernel_size"),
    "num_position_embeddings": (2**25, "position_embedding_size"),
    "pos_emb_height": (2**14, "init_pos_emb_height"),
    "pos_emb_width": (2**14, "init_pos_emb_width"),
    "mm_tokens_per_image": (2**20, "vision_soft_tokens_per_image"),
}


class _Tower(NamedTuple):
    """A tower's keys, and what it takes from the rest of the config."""

    keys: ConfigKeys
    outer: ConfigKeys
    output: int  # the language model's hidden size

    @property
    def pixels(self) -> int:
        """The values of one patch."""
        frames = self.keys.size("temporal_patch_size", 1)
        return self.keys.size("in_channels", 3) * frames * self.keys.size("patch_size") ** 2

    @property
    def merged(self) -> int:
        """The patches that make one token."""
        return self.keys.size("spatial_merge_size") ** 2

    @property
    def image_patches(self) -> int:
        return (self.keys.size("image_size") // self.keys.size("patch_size")) ** 2

    def sizes(self) -> tuple[int, int, int]:
        return self.keys.size("depth"), self.keys.size("hidden_size"), self.keys.size("intermediate_size")


def read_encoder(outer: ConfigKeys, hidden: int) -> tuple[Encoder | None, tuple[str, ...]]:
    """All its towers as one, and the names of those that are counted roughly or not at all."""
    known = _READERS.get(outer.word("model_type"))
    parameters, flops = 0, 0.0
    # Earlier plans hold configs from which the tower was dropped.
    sees = known or outer.has("image_token_id") or outer.has("image_token_index")
    rough = [TOWERS[_VISION]] if sees and _VISION not in outer.given else []
    for key in filter(outer.has, TOWERS):
        keys = replace(outer.nested(key), sizes=_SIZES)
        if key == _VISION and known:
            read, defaults = known
            encoder = read(_Tower(replace(keys, defaults=defaults), replace(outer, sizes=_SIZES), hidden))
        else:
            encoder = _rough(keys, hidden)
            rough.append(TOWERS[key])
        parameters += encoder.parameters
        flops += encoder.flops if key == _VISION else 0
    return Encoder(parameters, flops) if parameters else None, tuple(dict.fromkeys(rough))


def _encoder(*, body: int, projector: int, tables: int = 0, merged: float, attention: float) -> Encoder:
    """Each patch passes through `body`, and each token of `merged` patches through `projector`.

    `attention` is the width times the patches that one attends to, summed over the layers.
    """
    return Encoder(body + projector + tables, merged * (2 * body + 4 * attention) + 2 * projector)


def _linear(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _vit_layer(width: int, ffn: int) -> int:
    """With biases and two layer norms."""
    return 4 * _linear(width, width) + _linear(width, ffn) + _linear(ffn, width) + 4 * width


def _merger(tower: _Tower, width: int) -> int:
    joined = tower.merged * width
    return _linear(joined, joined) + _linear(joined, tower.output)


def _qwen2_vl(tower: _Tower) -> Encoder:
    depth, width, ratio = map(tower.keys.size, ("depth", "embed_dim", "mlp_ratio"))
    return _encoder(
        body=tower.pixels * width + depth * _vit_layer(width, ratio * width) + 2 * width,
        projector=_merger(tower, width),
        merged=tower.merged,
        attention=depth * width * tower.merged * _IMAGE_TOKENS,
    )


def _qwen2_5_vl(tower: _Tower) -> Encoder:
    keys, (depth, width, ffn) = tower.keys, tower.sizes()
    layer = 4 * _linear(width, width) + 2 * _linear(width, ffn) + _linear(ffn, width) + 2 * width
    full = len(keys.indices("fullatt_block_indexes") & set(range(depth)))
    window = (keys.size("window_size") // keys.size("patch_size")) ** 2
    return _encoder(
        body=tower.pixels * width + depth * layer + width,
        projector=_merger(tower, width),
        merged=tower.merged,
        attention=width * (full * tower.merged * _IMAGE_TOKENS + (depth - full) * window),
    )


def _qwen3_vl(tower: _Tower) -> Encoder:
    depth, width, ffn = tower.sizes()
    deep = len(tower.keys.indices("deepstack_visual_indexes"))  # inner layers with mergers of their own
    return _encoder(
        body=_linear(tower.pixels, width) + depth * _vit_layer(width, ffn) + 2 * width,
        projector=(1 + deep) * _merger(tower, width) + deep * 2 * tower.merged * width,
        tables=tower.keys.size("num_position_embeddings") * width,
        merged=tower.merged,
        attention=depth * width * tower.merged * _IMAGE_TOKENS,
    )


def _glm4v(tower: _Tower) -> Encoder:
    """Its `intermediate_size` is the projector's; the layers' is the output's size."""
    (depth, width, ffn), output = tower.sizes(), tower.output
    layer = width * (4 * width + 3 * output + 2 + 3 * tower.keys.flag("attention_bias"))
    return _encoder(
        body=_linear(tower.pixels, width) + depth * layer + 2 * width,
        projector=_linear(tower.merged * width, output) + output * (output + 3 * ffn + 2),
        tables=tower.image_patches * width,
        merged=tower.merged,
        attention=depth * width * tower.merged * _IMAGE_TOKENS,
    )


def _gemma3(tower: _Tower) -> Encoder:
    depth, width, ffn = tower.sizes()
    return _encoder(
        body=_linear(tower.pixels, width) + depth * _vit_layer(width, ffn) + 2 * width,
        projector=width * (1 + tower.output),
        tables=tower.image_patches * width,
        merged=tower.image_patches / tower.outer.size("mm_tokens_per_image", 256),
        attention=depth * width * tower.image_patches,
    )


def _gemma4(tower: _Tower) -> Encoder:
    depth, width, ffn = tower.sizes()
    heads, kv_heads, dim = map(tower.keys.size, ("num_attention_heads", "num_key_value_heads", "head_dim"))
    layer = width * (2 * (heads + kv_heads) * dim + 3 * ffn + 4) + 2 * dim
    return _encoder(
        body=tower.pixels * width + depth * layer,
        projector=width * tower.output,
        tables=2 * tower.keys.size("num_position_embeddings") * width,
        merged=tower.merged,
        attention=depth * heads * dim * tower.merged * tower.outer.size("mm_tokens_per_image", 280),
    )


def _kimi(tower: _Tower) -> Encoder:
    depth, width, ffn = tower.sizes()
    return _encoder(
        body=_linear(tower.pixels, width) + depth * _vit_layer(width, ffn) + 4 * width,
        projector=_merger(tower, width),
        tables=tower.keys.size("pos_emb_height") * tower.keys.size("pos_emb_width") * width,
        merged=tower.merged,
        attention=depth * width * tower.merged * _IMAGE_TOKENS,
    )


def _pixtral(tower: _Tower) -> Encoder:
    (depth, width, ffn), output = tower.sizes(), tower.output
    merged = tower.outer.size("spatial_merge_size", 2) ** 2
    biases = 2 * tower.outer.flag("multimodal_projector_bias")
    return _encoder(
        body=width * (tower.pixels + depth * (4 * width + 3 * ffn + 2) + 2),
        projector=merged * width**2 + output * (width + output + biases),
        merged=merged,
        attention=depth * width * merged * _IMAGE_TOKENS,
    )


def _rough(keys: ConfigKeys, output: int) -> Encoder:
    """A plain transformer of its depth and width, with four patches to a token."""
    try:
        depth, width = keys.size("depth"), keys.size("embed_dim" if keys.has("embed_dim") else "hidden_size")
        layer = _vit_layer(width, keys.size("intermediate_size", 4 * width))
    except InputError:  # an unknown tower may mean anything by these keys
        return Encoder(0, 0.0)
    layer *= 2 if keys.has("conv_kernel_size") else 1  # a conformer has a second block and a convolution
    attention = depth * width * 4 * _IMAGE_TOKENS
    return _encoder(body=depth * layer, projector=width * output, merged=4, attention=attention)


def _shape(depth: int, width: int, ffn: int, patch: int, **others: Any) -> dict[str, Any]:
    shape = {"depth": depth, "hidden_size": width, "intermediate_size": ffn, "patch_size": patch}
    return shape | {"spatial_merge_size": 2} | others


_QWEN2 = _shape(32, 3584, 3420, 14, temporal_patch_size=2)
_QWEN3_5 = _shape(27, 1152, 4304, 16, temporal_patch_size=2, num_position_embeddings=2304)
_QWEN3_VL = _QWEN3_5 | {"deepstack_visual_indexes": (8, 16, 24)}
_GLM4V = _shape(24, 1536, 13696, 14, temporal_patch_size=2, image_size=336)
_GEMMA4 = _shape(16, 768, 3072, 16, spatial_merge_size=3, num_position_embeddings=10240)

# By the outer config's `model_type`, with the defaults that transformers gives the tower's keys.
_READERS: dict[str, tuple[Callable[[_Tower], Encoder], Mapping[str, Any]]] = {
    "qwen2_vl": (_qwen2_vl, _QWEN2 | {"embed_dim": 1280, "mlp_ratio": 4}),
    "qwen2_5_vl": (_qwen2_5_vl, _QWEN2 | {"window_size": 112, "fullatt_block_indexes": (7, 15, 23, 31)}),
    "qwen3_vl": (_qwen3_vl, _QWEN3_VL),
    "qwen3_vl_moe": (_qwen3_vl, _QWEN3_VL),
    "qwen3_5": (_qwen3_vl, _QWEN3_5),
    "qwen3_5_moe": (_qwen3_vl, _QWEN3_5),
    "glm4v": (_glm4v, _GLM4V),
    "glm4v_moe": (_glm4v, _GLM4V),
    "gemma3": (_gemma3, _shape(12, 768, 3072, 16, image_size=224)),
    "gemma4": (_gemma4, _GEMMA4 | {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64}),
    "kimi_k25": (_kimi, _shape(27, 1152, 4304, 14, pos_emb_height=64, pos_emb_width=64)),
    "mistral3": (_pixtral, _shape(24, 1024, 4096, 14)),
}
