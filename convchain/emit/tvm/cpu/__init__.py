"""Vectorised, threaded kernels for any processor that LLVM knows."""

from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.program import CpuProgram

__all__ = ["CpuProgram", "Machine"]
