"""Calls on DTensors: each rank runs the kernel on its own shard, at that shard's global positions.

A rank that simply ran the call on its local tensor would count its positions from 0. So the request
is rewritten for each shard. With 1024 tokens sharded over two ranks:

    x = distribute_tensor(torch.zeros(1, 1024, 64), mesh, [Shard(1)])
    fastpe.add_positional(x)  # Each rank adds to 512 tokens, and rank 1 does so with offset=512.

Inputs with an entry for each token, such as positions or a mask, are sharded as the tokens are. The
others, such as a learned table, are replicated, and their gradients are summed over the ranks.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Size, Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._call import rotations, shapes
from .._call.inputs import INPUTS
from .._call.names import Array
from .._call.request import Arrays, Problem, Request
from .._plan import lowering
from .._portable.operations import problem_of
from .._run.lengths import at_its_length
from .._spec import Cells
from ..encodings import Grid
from . import tokens


def _placements(request: Request, problem: Problem, mesh: DeviceMesh) -> list[Placement]:
    """Return how the tokens are placed on the mesh, which is also how the result will be."""
    field = request.options.operation.tokens_from
    tokens_from = getattr(request.arrays, field)
    if not isinstance(tokens_from, DTensor):
        return [Replicate()] * mesh.ndim
    for each in tokens_from.placements:
        on_tokens = type(each) is Shard and each.dim % tokens_from.ndim < len(problem.tokens)
        if not (on_tokens or each.is_replicate()):
            raise ValueError(
                f"{request.options.name(field)} has placement {each!r}, but must be replicated or "
                "sharded on an axis other than the channels: redistribute it first"
            )
    return [
        Shard(p.dim % tokens_from.ndim) if isinstance(p, Shard) else p
        for p in tokens_from.placements
    ]


def _first_token(length: int, axis: int, mesh: DeviceMesh, placements: list[Placement]) -> int:
    """Return the global index of this rank's first token along an axis of that length.

    Shards are cut as torch.chunk cuts them: they are equal until the axis runs out.
    """
    first = 0
    for k, (each, rank) in enumerate(zip(placements, mesh.get_coordinate() or (), strict=True)):
        if each.is_shard(axis):
            chunk = -(-length // mesh.size(k))
            skipped = min(rank * chunk, length)
            first, length = first + skipped, min(chunk, length - skipped)
    return first


def _changes_for_shards(
    request: Request, problem: Problem, device: torch.device, placements: list[Placement]
) -> dict[str, Array]:
    """Return changes to the request that keep it right for any shard, given its first position.

    Per-token inputs get every token axis, so that they can be sharded like the tokens. A shard of a
    grid is not a grid, so it gets explicit coordinates, and a mask in place of the prefix.
    """
    options, arrays = request.options, request.arrays
    each = tokens.of(problem, request, device)
    changes: dict[str, Array] = {
        name: each.given(name) for name in INPUTS if INPUTS[name].shape == "tokens"
    }
    if problem.axes.cos:
        changes |= {name: each.given(name) for name in ("cos", "sin")}
    if arrays.offsets is not None and problem.axes.offsets == ():
        changes["offsets"] = arrays.offsets.reshape(())
    grid = options.encoding._whole_grid
    if grid is not None and any(p.is_shard(k) for p in placements for k in problem.counted):
        step = grid._steps if arrays.positions is None else 1.0
        whole = Grid(grid.shape, grid.axis, order=grid.order, widths=grid.widths, step=step)
        changes["encoding"] = Cells(whole)
        if arrays.positions is None:
            changes["positions"] = each.coordinates()
        if grid.prefix:
            inside, mask = each.number() >= grid.prefix, changes["mask"]
            if isinstance(mask, DTensor):
                inside = DTensor.from_local(inside, mask.device_mesh, run_check=False)
            changes["mask"] = inside if mask is None else (mask != 0) & inside
    return changes


def _with_heads(
    request: Request, problem: Problem, placements: list[Placement]
) -> tuple[Request, Problem]:
    """Prepare a call with a norm, so that a weight for each head is sharded as the heads are."""
    assert problem.heads is not None
    across = len(rotations.mean_axes(request.options, problem)) > 1
    if across and any(each.is_shard(problem.heads) for each in placements):
        raise ValueError(
            f"{request.options.name('source')} is sharded by heads, but the norm takes its mean "
            "across them: redistribute it first, or apply the norm yourself"
        )
    if not rotations.per_head(problem, weight := request.arrays.norm_weight):
        return request, problem
    if isinstance(weight, DTensor) and weight.ndim == 1:  # Its shards need not be whole heads.
        weight = weight.redistribute(placements=[Replicate()] * len(placements))
    problem = problem._replace(axes=problem.axes._replace(norm_weight=(problem.heads,)))
    return request.having(norm_weight=weight.reshape(-1, problem.shape[-1])), problem


def _seed_of_shard(seed: Tensor, mesh: DeviceMesh, placements: list[Placement]) -> Tensor:
    """Return a seed for dropout that differs between shards, and is the same in their replicas."""
    if not isinstance(seed, DTensor):
        # Each rank may have drawn another seed, so the replicas agree on the greatest.
        drawn = [Partial("max") if p.is_replicate() else Replicate() for p in placements]
        seed = DTensor.from_local(seed.long(), mesh, drawn, run_check=False)
    shard = 0
    for k, (each, rank) in enumerate(zip(placements, mesh.get_coordinate() or (), strict=True)):
        shard = shard * mesh.size(k) + rank if each.is_shard() else shard
    # The shard's number goes in the high bits, where it cannot undo a seed that counts steps.
    own: Tensor = seed.full_tensor().long() ^ (shard << 40)
    return own


def evaluate(request: Request, run: Callable[[Request], Tensor]) -> Tensor:
    """Run a request that has a DTensor, by calling `run` on this rank's shards.

    An ordinary tensor among the inputs is taken to be whole, and the same on every rank.
    """
    if not any(isinstance(each, DTensor) for each in request.arrays):  # as for one of q and k
        return run(request)
    return tokens.with_channels_last(request, lambda each: _evaluate(each, run))


def _evaluate(request: Request, run: Callable[[Request], Tensor]) -> Tensor:
    options, problem = request.options, problem_of(request)
    shapes.check_offset(options, problem, request.offset)
    some = next(each for each in request.arrays if isinstance(each, DTensor))
    mesh, placements = some.device_mesh, _placements(request, problem, some.device_mesh)
    # The frequencies depend on the length of the whole sequence, and not on that of a shard.
    if options.encoding._follows_length:
        whole = {
            name: each.full_tensor()
            for name in ("positions", "offsets")
            if isinstance(each := getattr(request.arrays, name), DTensor)
        }
        fixed = at_its_length(problem, request.having(**whole)).options
        request = request._replace(options=fixed)
    request = request.having(**_changes_for_shards(request, problem, some.device, placements))

    if problem.heads is not None:
        request, problem = _with_heads(request, problem, placements)
    seed = request.arrays.seed
    request = request.having(seed=None)

    def local(name: str, array: Tensor | None) -> Tensor | None:
        """Return the part of an input that this rank's tokens need."""
        if array is None:
            return None
        axes = getattr(problem.axes, name) or ()
        if INPUTS[name].shape == "tokens" or (axes and name not in ("offsets", "norm_weight")):
            full = name == options.operation.tokens_from
            shape = zip(array.shape, problem.tokens, strict=False)
            axes = [k if full or n == size else None for k, (n, size) in enumerate(shape)]
        wanted = [
            Shard(axes.index(p.dim)) if isinstance(p, Shard) and p.dim in axes else Replicate()
            for p in placements
        ]
        if not isinstance(array, DTensor):
            array = DTensor.from_local(array, mesh, run_check=False)
        # An input that every shard uses whole has a gradient that is the sum of the shards'.
        both = zip(placements, wanted, strict=True)
        gradient = [Partial() if p.is_shard() and w.is_replicate() else w for p, w in both]
        return array.redistribute(mesh, wanted).to_local(grad_placements=gradient)

    arrays = Arrays(*map(local, Arrays._fields, request.arrays))
    if seed is not None:
        arrays = arrays._replace(seed=_seed_of_shard(seed, mesh, placements))
    offset = request.offset
    if arrays.positions is None and not (options.encoding._grid or problem.axes.cos):
        axis = problem.counted[0]
        offset += _first_token(problem.tokens[axis], axis, mesh, placements)
    result = run(Request(request.options, arrays, offset))
    strides = lowering.contiguous(problem.shape, "int8", None).strides
    return DTensor.from_local(
        result,
        mesh,
        placements,
        run_check=False,
        shape=Size(problem.shape),
        stride=strides,
    )
