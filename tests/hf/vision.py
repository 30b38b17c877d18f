"""Tiny seeded models of diffusers and timm, each with the arguments for one call."""

import diffusers
import timm
import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from torch import rand

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}


def _ids(tokens, axes):
    return torch.randint(40, (tokens, axes)).float()


def _flux():
    model = diffusers.FluxTransformer2DModel(
        **_HEADS,
        in_channels=4,
        num_single_layers=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    return model, (rand(2, 12, 4), rand(2, 5, 8), rand(2, 8), rand(2), _ids(12, 3), _ids(5, 3))


def _flux2():
    model = diffusers.Flux2Transformer2DModel(
        **_HEADS, in_channels=4, num_single_layers=1, joint_attention_dim=8, axes_dims_rope=(4,) * 4
    )
    return model, (rand(2, 12, 4), rand(2, 5, 8), rand(2), _ids(12, 4), _ids(5, 4), rand(2))


def _qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        **_HEADS, in_channels=4, joint_attention_dim=8, axes_dims_rope=(4, 6, 6)
    )
    return model, (rand(2, 12, 4), rand(2, 5, 8), None, rand(2), [(1, 3, 4)] * 2)


def _hunyuan_video():
    model = diffusers.HunyuanVideoTransformer3DModel(
        **_HEADS,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=8,
        pooled_projection_dim=8,
        rope_axes_dim=(4, 6, 6),
    )
    text = rand(2, 5, 8), torch.ones(2, 5), rand(2, 8)
    return model, (rand(2, 16, 2, 4, 6), rand(2), *text, rand(2))


def _cogvideox(rotates=True):
    model = diffusers.CogVideoXTransformer3DModel(
        **_HEADS, time_embed_dim=8, text_embed_dim=8, use_rotary_positional_embeddings=rotates
    )
    tables = get_3d_rotary_pos_embed(16, ((0, 0), (2, 3)), (2, 3), 2)
    return model, (rand(2, 2, 16, 4, 6), rand(2, 5, 8), rand(2), None, None, tables)


def _ltx():
    model = diffusers.LTXVideoTransformer3DModel(
        **_HEADS, in_channels=4, cross_attention_dim=32, caption_channels=8
    )
    return model, (rand(2, 12, 4), rand(2, 5, 8), rand(2), torch.ones(2, 5), 2, 2, 3)


def _lumina2():
    model = diffusers.Lumina2Transformer2DModel(
        hidden_size=64,
        num_layers=1,
        num_refiner_layers=1,
        num_attention_heads=4,
        num_kv_heads=2,
        axes_dim_rope=(4, 6, 6),
        cap_feat_dim=8,
    )
    mask = torch.arange(5) < torch.tensor([[5], [3]])
    return model, (rand(2, 16, 4, 6), rand(2), rand(2, 5, 8), mask)


def _wan():
    model = diffusers.WanTransformer3DModel(**_HEADS, text_dim=8, ffn_dim=8)
    return model, (rand(2, 16, 2, 4, 6), rand(2), rand(2, 5, 8))


def _z_image():
    model = diffusers.ZImageTransformer2DModel(
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=8,
        axes_dims=[4, 6, 6],
    )
    return model, ([rand(16, 1, 4, 6)], rand(1), [rand(5, 8)])


def _of_timm(name, **more):
    def build():
        sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": 64, "patch_size": 16}
        return timm.create_model(name, **sizes | more), (rand(2, 3, 64, 64),)

    return build


BUILDERS = {
    "flux": _flux,
    "flux2": _flux2,
    "qwen_image": _qwen_image,
    "hunyuan_video": _hunyuan_video,
    "cogvideox": _cogvideox,
    "ltx": _ltx,
    "lumina2": _lumina2,
    "wan": _wan,
    "z_image": _z_image,
    "eva02": _of_timm("eva02_tiny_patch14_224"),
    "dinov3": _of_timm("vit_small_patch16_dinov3"),
    "learned frequencies": _of_timm("vit_small_patch16_rope_mixed_224"),
    "perception encoder": _of_timm("vit_pe_core_tiny_patch16_384", attn_pool_num_heads=2),
    "dropped patches": _of_timm("eva02_tiny_patch14_224", patch_drop_rate=0.3),
}


def build(name, **more):
    """Returns the model, with weights large enough for positions to matter, and its arguments."""
    torch.manual_seed(0)
    model, arguments = BUILDERS[name](**more)
    for key, each in model.named_parameters():
        if "rope" not in key:
            each.data.normal_(0.5 if each.ndim == 1 else 0, 0.2)
    return model, arguments
