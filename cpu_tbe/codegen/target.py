"""The CPU that code is generated for. It is Numba's, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose it."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import llvmlite.binding as llvm
from numba.core import codegen, config

_PROBE = """
define void @probe(ptr %halves, ptr %bytes, ptr %out) {
  %h = load <16 x half>, ptr %halves
  %b = load <16 x i8>, ptr %bytes
  %x = fpext <16 x half> %h to <16 x float>
  %y = uitofp <16 x i8> %b to <16 x float>
  %z = call <16 x float> @llvm.fma.v16f32(<16 x float> %x, <16 x float> %y, <16 x float> %y)
  store <16 x float> %z, ptr %out
  ret void
}

define <8 x i32> @integers(<8 x i32> %x, <8 x i32> %y) {
  %z = mul <8 x i32> %x, %y
  ret <8 x i32> %z
}
"""


@dataclass(frozen=True)
class Target:
    """An instruction set, as far as the emitters care."""

    triple: str
    cpu: str
    features: str
    lanes: int  # float32 values in a vector register
    registers: int
    has_fma: bool
    has_half: bool  # without it, LLVM's conversions call a function that the JIT lacks, and the process aborts
    byte_products: Literal["vnni", "avx2"] | None = None  # the instructions that multiply bytes and add them up

    @property
    def name(self) -> str:
        if not self.triple.startswith("x86"):
            return self.triple.partition("-")[0]
        return {16: "avx512", 8: "avx2" if self.has_fma else "avx"}.get(self.lanes, "sse")

    @property
    def bytes_ahead(self) -> int:
        """How far to prefetch scattered rows from memory: the best on Zen 5, and on Zen 3, which has fewer buffers."""
        return (14 if self.lanes == 16 else 8) << 10

    def machine(self) -> Any:
        return _machine(self.triple, self.cpu, self.features)


def _machine(triple: str, cpu: str, features: str) -> Any:
    relocation = "static" if triple.startswith("x86") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


def describe_target(triple: str, cpu: str, features: str) -> Target:
    """Ask LLVM what it would emit: a CPU's name implies features that its feature string need not list."""
    assembly = _machine(triple, cpu, features).emit_assembly(llvm.parse_assembly(_PROBE))
    lanes = 16 if "%zmm" in assembly else 8 if "%ymm" in assembly else 4
    registers = 16 if triple.startswith("x86") and lanes < 16 else 32
    has_half = "__extendhfsf2" not in assembly and "__gnu_h2f_ieee" not in assembly
    byte_products: Literal["vnni", "avx2"] | None = "avx2" if re.search(r"vpmulld.*%ymm", assembly) else None
    if ("+avx512vnni" if lanes == 16 else "+avxvnni") in features.split(",") and byte_products:
        byte_products = "vnni"
    return Target(triple, cpu, features, lanes, registers, "fmaf" not in assembly, has_half, byte_products)


@cache
def current_target() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return describe_target(llvm.get_process_triple(), cpu, features)
