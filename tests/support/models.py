"""Small models for PyTorch's compilers and exporters to trace."""

import torch

import fastpe
import fastpe.nn

from .cases import GRID


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = fastpe.nn.PositionalEmbedding(20, 8, "fairseq", padding_idx=0, scale=2.5)
        self.add = fastpe.nn.PositionalEncoding(scale=0.5)
        self.learned = fastpe.nn.LearnedPositionalEncoding(300, 8)
        self.rotary = fastpe.nn.RotaryEmbedding()
        self.fourier = fastpe.nn.RandomFourierFeatures(8, 6, 0.05)
        self.nerf = fastpe.nn.NerfEncoding(6, 2, convention="nerf-code")

    def forward(self, ids, offset=0):
        mask = ids != 0
        x = self.embed(ids, positions=fastpe.padded_positions(mask), mask=mask, offset=offset)
        x = self.learned(self.add(x, offset=offset), offset=offset)
        x = x + fastpe.encode(ids.shape[1], 8, dtype=x.dtype).to(x.device)
        q, k = self.rotary(x[:, None].expand(-1, 2, -1, -1), x[:, None], offset=offset)
        return fastpe.concat_positional(self.nerf(self.fourier(q + k)), 4, offset=offset)


def token_ids(length, device="cpu"):
    return torch.arange(3 * length, device=device).reshape(3, length) % 20


def single_modules():
    """Each of `fastpe.nn`, with a function from a length to its inputs."""
    torch.manual_seed(0)
    nn = fastpe.nn

    def sequence(length):
        return (torch.rand(2, length, 8),)

    def points(length):
        return (torch.rand(2, length, 3),)

    return {
        "PositionalEncoding": (nn.PositionalEncoding(scale=2), sequence),
        "LearnedPositionalEncoding": (nn.LearnedPositionalEncoding(50, 8), sequence),
        "PositionalEmbedding": (
            nn.PositionalEmbedding(20, 8, padding_idx=0),
            lambda length: (token_ids(length),),
        ),
        "RotaryEmbedding": (
            nn.RotaryEmbedding(),
            lambda length: sequence(length) + sequence(length),
        ),
        "FourierEmbedding": (nn.FourierEmbedding(fastpe.positional_weights, 8, 6), sequence),
        "RandomFourierFeatures": (nn.RandomFourierFeatures(8, 6, 0.1, 0, trainable=True), sequence),
        "NerfEncoding": (nn.NerfEncoding(8, (0, 0.5), include_input=True), sequence),
        "HashEncoding": (nn.HashEncoding(GRID), points),
        "SphericalHarmonics": (nn.SphericalHarmonics(4), points),
    }


def from_sizes(x):
    """Every argument that a model may work out from its input's shape."""
    _, length, width = x.shape
    x = x + fastpe.encode(length, 16, dtype=torch.float32)
    x = x + fastpe.encode(length + 2, width, "whisper", dtype=x.dtype)[2:]
    x = fastpe.add_positional(x, offset=2 * length, scale=width**-0.5)
    return fastpe.concat_positional(fastpe.apply_rotary(x, offset=length), width // 2)


def of_any_grid(x, extent=None, backend=None):
    """For channels-first images. Its grids and its scale follow their size."""
    grid = fastpe.Grid((None, None), extent=extent)
    x = fastpe.add_positional(x, grid, scale=x.shape[2] ** -0.5, channel_axis=1, backend=backend)
    return fastpe.concat_positional(x, 4, fastpe.Grid((None,)), channel_axis=1, backend=backend)
