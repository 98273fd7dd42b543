"""The file's nodes in SSA form and topological order. They are called steps, to tell them from the IR's nodes."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, GraphProto, NodeProto

from convchain.errors import ConvchainError
from convchain.importers.onnx.file import text
from convchain.importers.onnx.repairs import EXPORT_AGAIN, Repairs

STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(eq=False)
class Step:
    operator: str
    name: str
    inputs: list[str]  # an empty name is an optional input that was left out
    outputs: list[str]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    # For each name that its subgraphs read from outside, the tensor that this is.
    captured: Mapping[str, str] = field(default_factory=dict)

    @property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *self.captured.values()]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.operator})"


def steps_of(graph: GraphProto, given: Collection[str], repairs: Repairs) -> tuple[list[Step], dict[str, str]]:
    """The steps in the file's order, and for each tensor name the name of its last version.

    `given` are the inputs and initializers. Raises ConvchainError if the wiring has more than one reading.
    """
    repeats = Counter(text(node.name) for node in graph.node)
    for name, count in repeats.items():
        if name and count > 1:
            repairs.add(f"node {name!r}", f"{count} nodes have this name", "each is named after its output")
    steps = [_step(node, keeps_name=repeats[text(node.name)] == 1) for node in graph.node]
    written = {name for step in steps for name in step.outputs}
    taken = {*written, *given}
    latest = {name: name for name in given}
    versions: Counter[str] = Counter()
    unread: set[str] = set()
    early = overwriting = None
    for step in steps:
        if any(name in written and name not in latest for name in step.reads):
            early = early or step
        step.inputs = [latest.get(name, name) for name in step.inputs]
        step.captured = {name: latest.get(name, name) for name in step.captured}
        unread.difference_update(step.reads)
        for index, name in enumerate(step.outputs):
            if name in latest:
                if latest[name] in unread:
                    raise ConvchainError(f"{step} and an earlier node both write {name!r}. {EXPORT_AGAIN}")
                overwriting = step
                repairs.add(step, f"it overwrites the tensor {name!r}", "later nodes read the new value")
                while step.outputs[index] in taken:
                    versions[name] += 1
                    step.outputs[index] = f"{name}_{versions[name]}"
                taken.add(step.outputs[index])
            if name:
                latest[name] = step.outputs[index]
                unread.add(latest[name])
        step.name = step.name or next(filter(None, step.outputs), step.operator)
    if early and overwriting:
        raise ConvchainError(
            f"{early} reads a tensor before it is written, and {overwriting} overwrites one, so the order of the "
            f"nodes is ambiguous. {EXPORT_AGAIN}"
        )
    if early:
        repairs.add(early, "it comes before a node that it reads", "the nodes were sorted")
    return steps, latest


def needed_for(tensors: Iterable[str], steps: Sequence[Step]) -> list[Step]:
    """The steps that compute `tensors`, each after those that it reads."""
    writers = {name: step for step in steps for name in step.outputs if name}
    reads: dict[Step, list[Step]] = {}
    waiting = [writers[name] for name in tensors if name in writers]
    while waiting:
        if (step := waiting.pop()) not in reads:
            reads[step] = [writers[name] for name in step.reads if name in writers]
            waiting += reads[step]
    try:
        return list(TopologicalSorter({step: reads[step] for step in steps if step in reads}).static_order())
    except CycleError as error:
        cycle = " -> ".join(repr(step.name) for step in error.args[1][:8])
        raise ConvchainError(f"the nodes {cycle} form a cycle, so none can run first. Export it again.") from None


def _step(node: NodeProto, keeps_name: bool) -> Step:
    domain = "" if node.domain in STANDARD_DOMAINS else f"{text(node.domain)}."
    inputs, outputs = ([text(name) for name in names] for names in (node.input, node.output))
    attributes = {text(attribute.name): attribute for attribute in node.attribute}
    step = Step(domain + text(node.op_type), text(node.name) if keeps_name else "", inputs, outputs, attributes)
    step.captured = {name: name for name in _captured(node)}
    if any(attributes[text(attribute.name)] != attribute for attribute in node.attribute[:-1]):
        raise ConvchainError(f"node {text(node.name)!r} gives one attribute two values. {EXPORT_AGAIN}")
    return step


def _captured(node: NodeProto) -> Iterator[str]:
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {"", *(x.name for x in graph.input), *(x.name for x in graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in (*inner.input, *_captured(inner))]
        yield from (text(name) for name in (*read, *(x.name for x in graph.output)) if name not in own)
