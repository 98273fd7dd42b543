"""Which version of its operator each node is. Old converters often stamped one opset and wrote another."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from onnx import ModelProto, defs, helper

from convchain.errors import ConvchainError
from convchain.importers.onnx.repairs import Repairs
from convchain.importers.onnx.steps import STANDARD_DOMAINS, Step

# Later opsets may give an operator a meaning that this importer has not been checked against.
NEWEST_OPSET = 29
_FIRST_IR_WITH_OPSETS = 3


def possible_opsets(model: ModelProto, steps: Sequence[Step], repairs: Repairs) -> list[int]:
    """The stamped opset, or without a stamp all that the file could be, oldest first."""
    stamps = sorted({entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS} - {0})
    if stamps and not 1 <= stamps[0] <= stamps[-1] <= NEWEST_OPSET:
        raise ConvchainError(
            f"it is stamped opset {stamps[-1]}, and convchain reads opsets 1 to {NEWEST_OPSET}. "
            "Export the model at one of those."
        )
    if len(stamps) == 1 or (not stamps and 0 < model.ir_version < _FIRST_IR_WITH_OPSETS):
        return stamps or [1]
    newest = max((row[2] for row in helper.VERSION_TABLE if row[1] == model.ir_version), default=NEWEST_OPSET)
    candidates = stamps or range(1, min(newest, NEWEST_OPSET) + 1)
    misfits = {opset: sum(bool(_misfit(step, opset)) for step in steps) for opset in candidates}
    best = [opset for opset, count in misfits.items() if count == min(misfits.values())]
    fault = f"it is stamped with {len(stamps)} opsets" if stamps else "it has no opset import"
    repairs.add("the model", fault, f"read as opset {best[-1]}, which its nodes fit")
    return best


def version_of(step: Step, opset: int, repairs: Repairs) -> int:
    """The opset by whose rules to read `step`: the model's if it fits, else the closest that does."""
    fault = _misfit(step, opset)
    if not fault:
        return opset
    fitting = [other for other in range(1, NEWEST_OPSET + 1) if not _misfit(step, other)]
    version = min(fitting, key=lambda other: abs(other - opset), default=opset)
    fix = f"read as in opset {version}" if fitting else "each part is read as in the opset that has it"
    repairs.add(step, f"{fault} in opset {opset}", fix)
    return version


def _misfit(step: Step, opset: int) -> str | None:
    if step.operator not in _schemas():
        return None
    schema = next((schema for schema in _schemas()[step.operator] if schema.since_version <= opset), None)
    if schema is None or schema.deprecated:
        return "there is no such operator"
    allowed = schema.attributes
    if extra := [name for name in step.attributes if name not in allowed]:
        return f"it has no attribute {' or '.join(extra)}"
    if missing := [name for name, rule in allowed.items() if rule.required and name not in step.attributes]:
        return f"it needs the attribute {' and '.join(missing)}"
    if not schema.min_input <= len(step.inputs) <= schema.max_input:
        return f"it does not take {len(step.inputs)} inputs"
    return None


@cache
def _schemas() -> dict[str, list[defs.OpSchema]]:
    """Each standard operator's versions, newest first."""
    schemas = defaultdict(list)
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda schema: -schema.since_version):
        if not schema.domain:
            schemas[schema.name].append(schema)
    return dict(schemas)


def most_inputs(operator: str) -> int | None:
    """How many inputs any version of `operator` takes."""
    return max((schema.max_input for schema in _schemas().get(operator, ())), default=None)
