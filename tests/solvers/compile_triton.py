"""Compile the Triton kernel for several GPUs. test_triton.py runs this."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mf_torch.kernels.triton import sgd

if __name__ == "__main__":
    kernel = sgd.update_stratum
    for capability, width in [(80, 80), (90, 80), (90, 16), (80, 272)]:
        constants = {"guarded": width != 80} | sgd.get_compile_options(width)
        types = ["*i32", "*i32", "*fp32", "*i64", *["*fp32"] * 6]
        types += [*["fp32"] * 4, "i32", *["constexpr"] * 4]
        source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
