"""The table of precisions, and every tolerance. Commands, checks and messages follow from these."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from convchain.errors import ConvchainError
from convchain.options import CALIBRATION_OPTIONS, MODULE_MIN_SNR, Option, flag

# A head is a few steps in float32, so on equal inputs two runtimes agree to well within this.
DECODING_TOLERANCE = 1e-4
BASELINE_TOLERANCE = 1e-4  # against a recorded case that states none
# A case's tolerance is multiplied by this for compiled modules. Winograd's rounding comes to 1e-5 in deep networks,
# and a softmax magnifies it: VGG-16 is off by 7e-5.
BASELINE_SLACK = {"tvm": 5}
# In dB. The budget of int8 is spent by an estimate on some photos, and checked on a few others.
SNR_SHORTFALL = 6
# The root mean square by which an int8 module's layer may differ from the model of its arithmetic. Its largest error
# has int16's limit for outputs, since a value at a tie may round either way.
INT8_MODULE_RMS = 5e-3


@dataclass(frozen=True)
class Precision:
    tolerance: float  # the largest error of an output, as a share of its scale
    # The same for a layer, in the search for the first that diverges. A fault may start small and grow.
    layer_tolerance: float
    formats: tuple[str, ...] | None = None  # those that can hold it; None: all
    # "module:function", from (graph, metadata, progress) to a `verification.Rewritten`. None: as imported.
    rewrite: str | None = None
    roundoff: float = 0  # the largest relative error of a weight or result that the rewrite has rounded
    # Whether CPU kernels multiply in integers, with scales that they find at run time. The graph stays in fp32.
    integer_products: bool = False
    options: Mapping[str, Option] = field(default_factory=dict)  # further keywords of the rewrite
    # "module:function", from (graph, metadata, path, samples) to a `Verification`, where no limit on the outputs
    # could tell rounding from a fault.
    check: str | None = None
    lowest_opset: int | None = None  # if ONNX cannot hold it at every opset
    in_formats: Mapping[str, Precision] = field(default_factory=dict)  # where a format holds it in another way
    takes_format_options: bool = False  # whether the rewrite gets those too, such as `target`

    def in_format(self, to: str) -> Precision:
        return self.in_formats.get(to, self)

    @property
    def is_reduced(self) -> bool:
        """Whether the layers with weights round more than in fp32. A head that follows them never does."""
        return self.rewrite is not None or self.integer_products


_INT16 = Precision(tolerance=3e-2, layer_tolerance=1e-2, formats=("tvm",), integer_products=True)

PRECISIONS = {
    "fp32": Precision(tolerance=1e-3, layer_tolerance=1e-4),
    "fp16": Precision(
        tolerance=3e-2,
        layer_tolerance=3e-2,
        formats=("onnx", "tvm"),
        rewrite="convchain.verification.half:in_half_precision",
        roundoff=2**-11,
    ),
    # Its check starts each layer from the file's own integers, so the limits of fp32 hold.
    "int8": Precision(
        tolerance=1e-3,
        layer_tolerance=1e-4,
        formats=("onnx", "tvm"),
        rewrite="convchain.verification.int8:in_int8",
        options=CALIBRATION_OPTIONS,
        check="convchain.verification.int8:check_arithmetic",
        lowest_opset=13,  # the first with a scale for each filter
        in_formats={
            # The layers that are not in int8 may be in int16.
            "tvm": replace(
                _INT16,
                rewrite="convchain.verification.int8_module:in_int8",
                options={
                    "calibrate": CALIBRATION_OPTIONS["calibrate"],
                    "min_snr": replace(CALIBRATION_OPTIONS["min_snr"], default=MODULE_MIN_SNR),
                },
                check="convchain.verification.int8_module:check_arithmetic",
                takes_format_options=True,
            )
        },
    ),
    "int16": _INT16,
}


def precision_options() -> dict[str, Option]:
    return {name: option for precision in PRECISIONS.values() for name, option in precision.options.items()}


def check_is_held(precision: str, to: str) -> None:
    """Refuses a format that cannot hold the precision."""
    record = PRECISIONS[precision]
    if record.formats and to not in record.formats:
        dropped = " and ".join(["--precision", *map(flag, list(record.options)[:1])])
        raise ConvchainError(
            f"--precision {precision} applies only with --to {' or --to '.join(record.formats)}. "
            f"For --to {to}, leave out {dropped}."
        )


def parsed_precision_options(given: Mapping[str, Any], precision: str, to: str) -> dict[str, Any]:
    """The keywords for its rewrite. Refuses those of another precision or format, and an opset that cannot hold it."""
    own, lowest = PRECISIONS[precision].in_format(to).options, PRECISIONS[precision].lowest_opset
    if lowest and isinstance(opset := given.get("opset"), int) and opset < lowest:
        raise ConvchainError(f"--precision {precision} needs --opset {lowest} or more.")
    for name in precision_options():
        if given.get(name) is not None and name not in own:
            if name in PRECISIONS[precision].options:
                raise ConvchainError(f"{flag(name)} does not apply with --to {to}. Leave it out.")
            owners = [key for key, other in PRECISIONS.items() if name in other.options]
            raise ConvchainError(f"{flag(name)} applies only with --precision {' or '.join(owners)}.")
    return {name: option.parsed(name, given.get(name)) for name, option in own.items()}
