"""What docs/architecture.md promises to someone who adds an option, an input or an operation."""

import dataclasses
import re
import shutil

import pytest
import torch

import fastpe
from fastpe._call import arguments, operations, shapes
from fastpe._call.request import Arrays, Layout, Options, Request
from fastpe._torch import operators, schemas

from .support.processes import ROOT, run_python

X = torch.zeros(2, 3, 4)
#: For each option, a request in which it matters, and a value other than its default.
ADD = arguments.add(x=X)
ROTATE = arguments.rotate(
    fastpe.Rotary(scaling={"type": "dynamic", "factor": 2, "max_position_embeddings": 4}), x=X
)
FEATURES = arguments.fourier(X, None, "halves", True, weights=X[0], phase=X[0, 0])
HASH = arguments.hashed(X, fastpe.HashGrid())
OPTIONS = {
    "operation": (ADD, operations.CONCAT),
    "encoding": (ADD, fastpe.Grid((3,))),
    "scale": (ADD, 2.5),
    "amplitude": (FEATURES, 2.5),
    "backwards": (ROTATE, True),
    "axis": (ADD, 0),
    "width": (ADD, 7),
    "dtype": (ADD, "float16"),
    "order": (FEATURES, 2),
    "padding_idx": (ADD, 1),
    "backend": (ADD, "reference"),
    "channel_axis": (ADD, 1),
    "usual_axis": (ADD.having(channel_axis=1), True),
    "extra_length": (ROTATE, 9),
    "drop_below": (ADD, 6554),
    "norm": (ROTATE.having(operation=operations.NORMED_ROTATE), fastpe.RMSNorm(0.5, 1, True)),
    "partial_rows": (ROTATE.having(operation=operations.NORM_PULLBACK, norm_input=X), 5),
}
#: These say how q relates to k, and test_ambiguity.py follows them through the operators.
OF_PAIRS = ("align", "apart")


def _through_an_operators_arguments(request):
    operation = operations.OPERATIONS[request.options.operation.name]
    return schemas.from_arguments(operation, schemas.to_arguments(request))


@pytest.mark.parametrize("name", [name for name in Options._fields if name not in OF_PAIRS])
def test_no_option_is_lost_in_an_operator(name):
    request, value = OPTIONS[name]
    request = request.having(**{name: value})
    assert _through_an_operators_arguments(request).options == request.options


@pytest.mark.parametrize("name", Arrays._fields)
def test_no_input_is_lost_in_an_operator(name):
    owner = {"cos": ROTATE, "sin": ROTATE, "fourier_weights": FEATURES}.get(name, ADD)
    owner = HASH if name in ("params", "direction") else owner
    request = Request(owner.options, Arrays(**{name: X}))
    assert [field for field, _ in _through_an_operators_arguments(request).arrays.given()] == [name]


def test_a_new_operator_has_only_its_own_arguments():
    fields = ("source", "encoding", "axis", "scale")
    operators.register(row := dataclasses.replace(operations.ADD, name="short", schema=fields))
    operator = torch.ops.fastpe.short.default
    assert tuple(each.name for each in operator._schema.arguments) == fields
    request = arguments.add(x=X + 1, encoding="whisper", scale=2).having(operation=row)
    assert torch.equal(
        schemas.call_operator(request), fastpe.add_positional(X + 1, "whisper", scale=2)
    )
    torch.library.opcheck(operator, (), schemas.to_arguments(request), test_utils="test_faketensor")


def test_an_unknown_argument_is_not_dropped():
    with pytest.raises(TypeError, match="noise"):
        arguments.add(x=X, noise=0.1)


def test_an_operation_with_a_second_result():
    def shape_rule(options, given):
        problem = shapes.sequence(options, given)
        # It needs a field of the kernels' `Addresses`, and an addition has no use for this one.
        return problem._replace(extra=(("phase", Layout(problem.tokens, "float64")),))

    changes = {"name": "add_and_more", "shape_rule": shape_rule, "results": 2, "derivative": None}
    operators.register(operation := dataclasses.replace(operations.ADD, **changes))
    for x in (X, X + 1, X.to("meta")):  # recorded, replayed, and with no values
        first, second = schemas.call_operator(ADD.having(operation=operation, source=x))
        assert (second.shape, second.dtype, second.device) == ((2, 3), torch.float64, x.device)
        assert x.is_meta or torch.equal(first, fastpe.add_positional(x))


@pytest.mark.thorough
def test_an_input_that_is_declared_once_is_checked_replayed_and_batched(tmp_path):
    """On a copy of the source with one more line. The kernel's part is left out."""
    shutil.copytree(ROOT / "fastpe", tmp_path / "fastpe")
    path = tmp_path / "fastpe/_call/inputs.py"
    line = '    gate: Annotated[Array, Input(INTEGERS, "tokens")] = None\n'
    path.write_text(re.sub(r"    norm_input: .*\n", lambda m: m[0] + line, path.read_text("utf-8")))
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import pytest, torch
        from fastpe import additive
        from fastpe._plan import lowering
        from fastpe._run.dispatch import dispatcher

        seen, plan = [], lowering.plan
        def without_the_gate(request, problem, layouts, addresses, target):
            seen.append(tuple(map(int, layouts.pop("gate").shape)))
            del addresses["gate"]
            return plan(request, problem, layouts, addresses, target)
        lowering.plan = without_the_gate

        def call(gate, x=torch.zeros(2, 5, 4)):
            return dispatcher()(additive._ADD, x=x, gate=gate)

        ones = torch.ones(3, 5, dtype=torch.long)
        call(ones[0]), call(ones[1])
        with pytest.raises(TypeError, match="gate has dtype float32, but must be integers"):
            call(ones[0].float())
        with pytest.raises(ValueError, match="gate has shape"):
            call(ones)
        assert torch.func.vmap(call)(ones).shape == (3, 2, 5, 4)
        torch.compile(call, fullgraph=True, backend="aot_eager")(ones[:2])
        print(seen)
    """
    assert run_python(script) == "[(5,), (3, 1, 5), (2, 5)]"
