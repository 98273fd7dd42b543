"""Machines with each dot product, which run on any processor."""

from dataclasses import asdict, replace

from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.cpu import costs, dot_products
from convchain.emit.tvm.cpu.dispatch import problem_of
from convchain.emit.tvm.cpu.prepare import planned, prepared
from convchain.system import processor
from tests.emit.tvm.cpu.support import MACHINES

_MACHINES = {"avx2": "avx2", "avxvnni": "avx2", "avx512vnni": "avx512", "dotprod": "neon"}
EXTENSIONS = list(_MACHINES)


class PlainDot(dot_products.DotProduct):
    """What the instruction computes, in plain arithmetic."""

    def add(self, total, inputs, weights):
        def term(word, place, is_unsigned):
            word = tir.let(tirx.reinterpret(total.ty, word))
            signed = (word << 32 - self.bits * (place + 1)) >> 32 - self.bits
            return signed & (1 << self.bits) - 1 if is_unsigned else signed

        return total + sum(term(inputs, n, self.offset) * term(weights, n, False) for n in range(self.terms))


def machine_with(extension):
    """The instructions are the real ones for AVX2, which the tests' modules may use if this processor has it."""
    machine = MACHINES[_MACHINES[extension]]
    dots = [dot_products.fastest({extension}, machine.lanes, bits) for bits in (16, 8)]
    if extension not in processor.extensions() & {"avx2"}:
        dots = [dot and PlainDot(**asdict(dot)) for dot in dots]
    return replace(machine, dot=dots[0], byte_dot=dots[1], cores=8)


def only_problem(model, machine):
    steps = planned(prepared(model.graph, machine), machine).steps
    (problem,) = filter(None, (problem_of(step, model.metadata.default_sizes, exact=False) for step in steps))
    return problem


def integer_methods(model, machine, int8_patch=None):
    problem = replace(only_problem(model, machine), int8_patch=int8_patch)
    return [x for x in costs.methods(problem, machine) if costs.Choice(x, 0, 0).tile.dot]
