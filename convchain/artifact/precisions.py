"""The table of precisions, and every tolerance. Commands, checks and messages follow from these."""

from dataclasses import dataclass

# A head is a few steps in float32, so on equal inputs two runtimes agree to well within this.
DECODING_TOLERANCE = 1e-4
BASELINE_TOLERANCE = 1e-4  # against a recorded case that states none
# A case's tolerance is multiplied by this for compiled modules. Winograd's rounding comes to 1e-5 in deep networks,
# and a softmax magnifies it: VGG-16 is off by 7e-5.
BASELINE_SLACK = {"tvm": 5}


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

    @property
    def is_reduced(self) -> bool:
        """Whether the layers with weights round more than in fp32. A head that follows them never does."""
        return self.rewrite is not None or self.integer_products


PRECISIONS = {
    "fp32": Precision(tolerance=1e-3, layer_tolerance=1e-4),
    "fp16": Precision(
        tolerance=3e-2,
        layer_tolerance=3e-2,
        formats=("onnx", "tvm"),
        rewrite="convchain.verification.half:in_half_precision",
        roundoff=2**-11,
    ),
    "int16": Precision(tolerance=3e-2, layer_tolerance=1e-2, formats=("tvm",), integer_products=True),
}
