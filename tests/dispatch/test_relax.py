"""`wb.BLASDispatch`, on the real TVM."""

import re
import sys

import pytest
import torch
from whisper.model import ResidualAttentionBlock

import workbench as wb
from tests.helpers import assert_near, need
from workbench.kernels.linear import MAX_GEMV_ROWS

each_target = pytest.mark.parametrize(("target", "library"), [("cuda", "cublas"), ("rocm", "hipblas")])
TYPES = {"cuda": torch.float32, "rocm": torch.float16}  # TVM's hipBLAS patterns take no float32


@pytest.fixture
def tvm():
    need("tvm.relax")
    return need("tvm")


def layers(tvm, **rows):
    """A function of each name: relu(x @ w + b), for x of so many rows, where "n" is any number."""
    relax, builder = tvm.relax, tvm.relax.BlockBuilder()
    for name, leading in rows.items():
        shapes = [[tvm.tirx.Var("n", "int64") if size == "n" else size for size in leading] + [8], [8, 4], [4]]
        x, w, b = inputs = [relax.Var(n, relax.TensorType(s, "float16")) for n, s in zip("xwb", shapes, strict=True)]
        with builder.function(name, inputs):
            with builder.dataflow():
                y = builder.emit_output(relax.op.nn.relu(relax.op.matmul(x, w) + b))
            builder.emit_func_output(y)
    return builder.get()


def offloaded(module):
    return {name.name_hint for name, function in module.functions_items() if "call_dps_packed" in function.script()}


def built(tvm, module):
    machine = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())

    def call(name, *tensors):
        result = machine[name](*(tvm.runtime.from_dlpack(tensor.detach()) for tensor in tensors))
        return torch.from_dlpack(result if hasattr(result, "__dlpack__") else result[0])

    return call


@each_target
def test_rows_decide_and_names_do_not(tvm, target, library):
    rows = {"decode": [1, 1], "step": [MAX_GEMV_ROWS], "more": [MAX_GEMV_ROWS + 1], "batch_decode": ["n", 1]}
    rows |= {"decoder_prefill": [1, "n"], "audio_decoder": [1, 1500]}
    module = wb.BLASDispatch(target, codegen="torch")(layers(tvm, **rows))
    assert offloaded(module) == set(rows) - {"decode", "step"}
    assert f"{library}.matmul_bias_relu" in module["more"].script()
    call, w, b = built(tvm, module), torch.randn(8, 4).half(), torch.randn(4).half()
    for name, leading in rows.items():
        x = torch.randn(*[5 if size == "n" else size for size in leading], 8).half()
        assert_near(call(name, x, w, b), (x.double() @ w.double() + b).relu(), 2e-3, name)


@each_target
def test_a_module_with_only_a_decode_function_is_left_alone(tvm, target, library):
    module = layers(tvm, decode=[1, 1])
    tvm.ir.assert_structural_equal(wb.BLASDispatch(target, codegen="torch")(module), module)


@each_target
@pytest.mark.parametrize("length", [1, 7])
def test_a_whisper_block_is_partitioned_built_and_run_as_pytorchs_pass_would_route_it(tvm, target, library, length):
    block = ResidualAttentionBlock(32, 2, cross_attention=True).eval()
    inputs = torch.randn(1, length, 32).to(TYPES[target]), torch.randn(1, 20, 32).to(TYPES[target])
    frontend = need("tvm.relax.frontend.torch")
    keep_the_type = {
        "linear.default": lambda node, importer: importer.block_builder.emit(
            tvm.relax.op.linear(*importer.retrieve_args(node))
        )
    }
    program = torch.export.export(block, inputs)
    module = frontend.from_exported_program(program, run_ep_decomposition=False, custom_convert_map=keep_the_type)
    dispatch = wb.BLASDispatch(tvm.target.Target({"kind": target}) if target == "cuda" else target, codegen="torch")
    assert isinstance(dispatch, tvm.transform.ModulePass)
    module = tvm.transform.Sequential([dispatch])(module)
    patterns = re.findall(rf'"workbench_torch\.{library}\.(\w+)', module.script())
    plan = wb.dispatch_blas(block, *inputs).plan.on("cuda")
    assert len(patterns) == sum("a GEMM" in product.reason for product in plan) == (2 if length == 1 else 10)
    assert any("gelu" in pattern for pattern in patterns) == (length > 1)
    assert_near(built(tvm, module)("main", *inputs), block(*inputs), 1e-5 if target == "cuda" else 3e-3)


@each_target
def test_the_vendors_generator_is_run_where_tvm_has_one_and_is_missed_where_not(tvm, target, library):
    if tvm.get_global_func(name := f"relax.ext.{library}", allow_missing=True):
        pytest.skip("this TVM has the real one")
    wb.BLASDispatch(target, codegen="torch")(layers(tvm, main=[9]))
    with pytest.raises(RuntimeError, match=f"no {library} code generator; build it with USE_{library.upper()}=ON"):
        wb.BLASDispatch(target)
    given = []
    tvm.register_global_func(name, lambda functions, *_: given.extend(functions) or [])
    try:
        assert offloaded(wb.BLASDispatch(target)(layers(tvm, main=[9], decode=[1]))) == {"main"}
    finally:
        need("tvm_ffi").remove_global_func(name)
    assert [f"{library}.matmul_bias_relu" in function.script() for function in given] == [True]


def test_other_targets_and_generators_are_refused(tvm):
    for target in ("metal", tvm.target.Target("llvm"), None):
        with pytest.raises(ValueError, match=r"serves the targets \['cuda', 'rocm'\], got ('metal'|'llvm'|None)"):
            wb.BLASDispatch(target, codegen="torch")
    with pytest.raises(ValueError, match="codegen must be None"):
        wb.BLASDispatch("cuda", codegen="cublas")


def test_without_tvm_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm", None)
    with pytest.raises(ImportError, match=r"pip install \"\.\[tvm\]\""):
        wb.BLASDispatch("cuda")
