"""The fields by which Intel's and NVIDIA's forks choose how to compute a net. None changes a result in fp32."""

from collections.abc import Iterable, Iterator

from convchain.importers.caffe.message import Message
from convchain.importers.imported import Note

_NUMBER_TYPES = ("forward_type", "backward_type", "forward_math", "backward_math")

NET_FIELDS = (
    *("engine", "bn_stats_batch_size", "multinode"),
    *(f"default_{name}" for name in (*_NUMBER_TYPES, "conv_algos_override", "cudnn_math_override")),
    *("global_grad_scale", "global_grad_scale_adaptive", "eltwise_mem_sharing", "reduce_buckets"),
)
LAYER_FIELDS = ("engine", "quantization_param", *_NUMBER_TYPES, "cudnn_math_override", "debug")
CONVOLUTION_FIELDS = "conv_algorithm cudnn_convolution_algo_seeker conv_algos_override"

_INFERENCE_PRECISION = ("default_forward_type", "default_forward_math", "forward_type", "forward_math")


def precision_notes(messages: Iterable[Message]) -> Iterator[Note]:
    """For the net and its layers: the first that its fork would not run in fp32."""
    for message in messages:
        keys = [key for key in _INFERENCE_PRECISION if "FLOAT16" in message.words(key)]
        if keys or "quantization_param" in message:
            finding = f"{keys[0]} asks for fp16" if keys else "quantization_param asks for Intel's int8"
            yield Note(str(message.origin), finding, "the whole net is read in fp32; --precision can lower that")
            return
