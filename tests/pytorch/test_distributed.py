"""DTensor and DistributedDataParallel, with two gloo processes on loopback."""

import datetime
import itertools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import fastpe
import fastpe.nn

from ..support.differentiable import calls, leaves


def _same_bits_without_communication(mesh):
    torch.manual_seed(0)
    x, table, ids = torch.rand(3, 7, 8), torch.rand(20, 8), torch.randint(9, (3, 7))
    dynamic = fastpe.Rotary(scaling={"type": "dynamic", "factor": 2, "max_position_embeddings": 4})
    longer = distribute_tensor(torch.zeros(3, 30, 8), mesh, [Replicate()])
    axial, any_size = fastpe.Rotary.axial([4, 4]), fastpe.Grid((None, None), extent=3)
    head, rows = fastpe.Rotary(dim=8), table[None, :7]
    for function, whole in (
        (lambda x: fastpe.add_positional(x, offset=2**35), x),
        (fastpe.add_positional, x[:1, :1]),  # leaves one rank with nothing
        (lambda x: fastpe.add_positional(x, "fairseq", seq_axis=0), x),
        (lambda x: fastpe.add_positional(x, positions=ids, mask=ids[0] > 2), x),
        (lambda x: fastpe.add_positional(x, table, offset=ids[:, 0]), x),
        (lambda x: fastpe.add_positional(x, fastpe.Grid((3, 7), step=0.3)), x),
        (lambda x: fastpe.add_positional(x, fastpe.Grid((2, 3), prefix=1), mask=ids > 2), x),
        (lambda x: fastpe.concat_positional(x, 4, offset=torch.tensor([5])), x),
        (lambda x: fastpe.apply_rotary(x, dynamic, offset=3), x),
        (lambda x: fastpe.apply_rotary(x, axial, coordinates=torch.stack([ids, -ids], -1)), x),
        (lambda x: fastpe.apply_rotary(x, head, cos=table[:, :4], sin=table[:, 4:], offset=2), x),
        (lambda x: fastpe.apply_rotary(x, head, cos=rows[..., :4], sin=rows[..., 4:]), x),
        (lambda x: fastpe.apply_rotary_qk(x, -x, offset=3)[1], x),
        (lambda x: fastpe.apply_rotary_qk(x, longer, dynamic, align="start")[0], x),
        (
            lambda x: fastpe.add_positional(x, any_size, channel_axis=2),
            x[..., None].expand(3, 7, 8, 2),
        ),
        (lambda x: fastpe.fourier_features(x, table), x),
        (lambda x: fastpe.nerf_features(x, 2), x),
        (lambda ids: fastpe.embed(ids, table), ids),
        (lambda ids: fastpe.encode(ids, 8), ids),
    ):
        for placement in (Shard(0), Shard(1), Replicate()):
            sharded = distribute_tensor(whole, mesh, [placement])
            with CommDebugMode() as communication:
                got = function(sharded)
            assert communication.get_total_counts() == 0
            assert got.placements == (placement,)
            assert torch.equal(got.full_tensor(), function(whole))
    sharded = distribute_tensor(x, mesh, [Shard(1)])
    positions = distribute_tensor(ids, mesh, [Shard(1)])
    fastpe.apply_rotary(sharded, positions=positions, out=sharded)
    assert torch.equal(sharded.full_tensor(), fastpe.apply_rotary(x, positions=ids))
    with pytest.raises(ValueError, match="other than the channels"):
        fastpe.add_positional(distribute_tensor(x, mesh, [Shard(2)]))


def _gradients(mesh):
    axes = {"add-real": 1, "add-table": 1, "rotate-real": 2, "fourier": 0, "add-learned-scale": 1}
    for name, axis in (
        axes | {"rotate-by-rows": 2, "rotate-by-tokens": 2, "rotate-by-channels": 2}
    ).items():
        function, inputs = calls()[name]
        whole = leaves(inputs)
        expected = torch.autograd.grad(function(*whole).square().sum(), whole)
        placements = [Shard(axis)] + [Replicate()] * len(inputs)
        sharded = leaves(
            distribute_tensor(t, mesh, [p]) for t, p in zip(inputs, placements, strict=False)
        )
        got = torch.autograd.grad(function(*sharded).square().sum().full_tensor(), sharded)
        assert_close(tuple(each.full_tensor() for each in got), expected)


def _norm_sharded_by_heads(mesh):
    x, weights = torch.rand(2, 4, 3, 8), torch.rand(4, 8)
    sharded = distribute_tensor(x, mesh, [Shard(1)])
    for weight, placement in itertools.product(
        (weights[0], weights, weights.flatten()), (Replicate(), Shard(0))
    ):
        found = []
        for inputs in ((x, weight), (sharded, distribute_tensor(weight, mesh, [placement]))):
            q, w = leaves(inputs)
            result = fastpe.apply_rotary(q, norm=fastpe.RMSNorm(), norm_weight=w)
            found.append([result, *torch.autograd.grad(result, (q, w), inputs[0])])
        assert_close([each.full_tensor() for each in found[1]], found[0])
    with pytest.raises(ValueError, match="sharded by heads"):
        fastpe.apply_rotary(sharded, norm=fastpe.RMSNorm(across_heads=True))


def _dropout(mesh, rank):
    whole, torch_seeds = torch.full((4, 6, 32), 5.0), (0, rank)
    for placement, seed in itertools.product((Shard(0), Shard(1), Replicate()), torch_seeds):
        torch.manual_seed(seed)
        x = distribute_tensor(whole, mesh, [placement]).requires_grad_()
        result = fastpe.add_positional(x, dropout=0.5)
        kept = result.to_local() != 0
        dist.all_gather(masks := [torch.empty_like(kept) for _ in range(2)], kept)
        agreement = (masks[0] == masks[1]).float().mean()
        assert agreement == 1 if placement.is_replicate() else 0.4 < agreement < 0.6
        result.sum().full_tensor().backward()
        assert torch.equal(x.grad.to_local(), 2.0 * kept)


def _data_parallel_step(rank):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        fastpe.nn.PositionalEmbedding(9, 8),
        fastpe.nn.LearnedPositionalEncoding(5, 8),
        fastpe.nn.RandomFourierFeatures(8, 5, 0.1),
    )
    ids = torch.randint(9, (4, 5))
    expected = torch.autograd.grad(model(ids).mean(), list(model.parameters()))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(ids.chunk(2)[rank]).mean().backward()
    assert_close(tuple(each.grad for each in model.parameters()), expected)


def _rank(rank, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    patience = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", f"file://{meeting}", patience, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    _same_bits_without_communication(mesh)
    _gradients(mesh)
    _norm_sharded_by_heads(mesh)
    _dropout(mesh, rank)
    _data_parallel_step(rank)
    dist.barrier()
    dist.destroy_process_group()
    # Gloo's threads can outlive the group. If one frees a tensor while Python shuts down, the
    # process aborts (PyTorch issue 190489), so this skips the shutdown.
    os._exit(0)


@pytest.mark.slow
def test_two_processes(tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path / "meeting",), nprocs=2)  # raises what a rank does
