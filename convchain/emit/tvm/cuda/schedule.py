"""Packs small steps into few launches, since a launch takes longer than most of them.

A step waits until a convolution or a pool needs it, or until the end. Of the waiting steps, those that depend on each
other only within rows form a chain, and independent chains form a bundle, which is one launch.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from convchain.emit.tvm.cuda import top_k
from convchain.emit.tvm.cuda.dependencies import dependencies
from convchain.emit.tvm.planning.plan import Plan, Step
from convchain.emit.tvm.planning.views import View
from convchain.ir import ops
from convchain.ir.dims import Shape, substitute, volume

_MAX_ROW_WORK = 12288  # elements in all steps of a row. One block takes about as long for them as a launch does
_MAX_SERIAL_TERMS = 128  # of a reduction in a chain, where one thread computes each result
_MAX_SCATTER = 32  # a chain's threads go in row-major order; at most so many consecutive ones may write far apart
_MAX_TENSORS = 400  # a kernel's parameters must fit in 4 KiB


@dataclass(frozen=True)
class Chain:
    """A row is one index into the first `axes` axes. No step reads what the others write outside its own row."""

    steps: Sequence[Step]
    axes: int

    @property
    def rows(self) -> Shape:
        return self.steps[0].out.shape[: self.axes]


@dataclass(frozen=True)
class Bundle(Step):
    """Independent chains. The fields that it has as a Step are those of its last step."""

    chains: Sequence[Chain]

    @property
    def label(self) -> str:
        return f"{super().label} and {sum(len(chain.steps) for chain in self.chains) - 1} more"


def scheduled(plan: Plan, typical_sizes: Mapping[str, int]) -> Plan:
    scheduler = _Scheduler(plan.steps, typical_sizes)
    launches = list(scheduler.launches())
    launch_of = {number: at for at, chains in enumerate(launches) for chain in chains for number in chain}

    results: dict[int, list[tuple[str, View]]] = {}
    for done, whole in plan.layer_results.items():
        for layer, view in whole:
            writers = (number for number in range(done) if plan.steps[number].out.buffer is view.buffer)
            results.setdefault(max((launch_of[number] + 1 for number in writers), default=0), []).append((layer, view))
    return replace(plan, steps=[scheduler.step_for(chains) for chains in launches], layer_results=results)


type _Numbers = tuple[int, ...]  # of the steps of a chain, in order


class _Scheduler:
    def __init__(self, steps: Sequence[Step], typical_sizes: Mapping[str, int]) -> None:
        self._steps, self._needs, self._sizes = steps, dependencies(steps), typical_sizes

    def launches(self) -> Iterator[list[_Numbers]]:
        waiting: list[int] = []
        for number, step in enumerate(self._steps):
            if not step.group.has_window:
                waiting.append(number)
                continue
            needed = set(self._needs[number])
            for other in reversed(waiting):
                if other in needed:
                    needed.update(self._needs[other])
            yield from self._packed([other for other in waiting if other in needed])
            waiting = [other for other in waiting if other not in needed]
            yield [(number,)]
        yield from self._packed(waiting)

    def step_for(self, launch: Sequence[_Numbers]) -> Step:
        last = self._steps[max(map(max, launch))]
        if sum(map(len, launch)) == 1:
            return last
        chains = [self._chain(numbers) for numbers in launch]
        return Bundle(last.group, last.main_inputs, last.operands, last.out, chains)

    def _packed(self, numbers: Sequence[int]) -> Iterator[list[_Numbers]]:
        """Each step joins the chains that it needs in the latest level, or else starts a chain in the next."""
        levels: list[list[_Numbers]] = [[]]
        level_of: dict[int, int] = {}
        for number in numbers:
            level = max((level_of.get(other, 0) for other in self._needs[number]), default=0)
            needed = [chain for chain in levels[level] if not self._needs[number].keys().isdisjoint(chain)]
            joined = (*sorted(other for chain in needed for other in chain), number)
            if needed and not self._fits_one_block(self._chain(joined)):
                level, needed, joined = level + 1, [], (number,)
            if level == len(levels):
                levels.append([])
            levels[level] = [*(chain for chain in levels[level] if chain not in needed), joined]
            level_of[number] = level
        for chains in levels:
            yield from self._bundled(chains)

    def _bundled(self, chains: Sequence[_Numbers]) -> Iterator[list[_Numbers]]:
        bundle: list[_Numbers] = []
        for chain in chains:
            if len(chain) == 1 and isinstance(self._steps[chain[0]].op, ops.TopK | ops.Nms):
                yield [chain]  # their kernels choose their own threads
                continue
            if bundle and _tensors([self._steps[n] for numbers in (*bundle, chain) for n in numbers]) > _MAX_TENSORS:
                yield bundle
                bundle = []
            bundle.append(chain)
        if bundle:
            yield bundle

    def _chain(self, numbers: _Numbers) -> Chain:
        steps = [self._steps[number] for number in numbers]
        limits = [axes for number in numbers for other, axes in self._needs[number].items() if other in numbers]
        limits += [step.op.axis for step in steps if isinstance(step.op, ops.TopK)]
        return Chain(steps, min(limits, default=0))

    def _fits_one_block(self, chain: Chain) -> bool:
        work = sum(self._count(_work_tensor(step).shape[chain.axes :]) for step in chain.steps)
        is_small = work <= _MAX_ROW_WORK and _tensors(chain.steps) <= _MAX_TENSORS
        return is_small and all(self._suits_a_chain(step, chain.axes) for step in chain.steps)

    def _suits_a_chain(self, step: Step, axes: int) -> bool:
        shape, inner = step.out.shape, step.out.inner
        match step.op:
            case ops.TopK(k=k):
                return axes == len(shape) - 1 and k > top_k.FEW
            case ops.Nms() | ops.MatMul():
                return False
            case ops.Reduce() if self._count(_work_tensor(step).shape) > _MAX_SERIAL_TERMS * self._count(shape):
                return False
        return inner is None or self._count(shape[inner + 1 :]) <= _MAX_SCATTER

    def _count(self, shape: Shape) -> int:
        return substitute(volume(shape), self._sizes)


def _work_tensor(step: Step) -> View:
    """The tensor whose size measures a step's work."""
    return step.main_inputs[0] if isinstance(step.op, ops.Reduce | ops.TopK) else step.out


def _tensors(steps: Sequence[Step]) -> int:
    """An upper bound on their kernel's parameters. A TopK may add three scratch tensors."""
    return sum(len(step.main_inputs) + len(step.results) + 3 * isinstance(step.op, ops.TopK) for step in steps)
