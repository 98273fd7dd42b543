"""From a prototxt's tree to the layers that inference runs."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from convchain.importers.caffe import vendors
from convchain.importers.caffe.kinds import KINDS
from convchain.importers.caffe.legacy import upgraded
from convchain.importers.caffe.message import Message
from convchain.importers.files import MAX_LAYERS
from convchain.ir import Origin

_NET_FIELDS = "name layer layers input input_dim input_shape state force_backward debug_info mem_param"
_SOLVER_FIELDS = ("net", "train_net", "test_net", "net_param", "base_lr", "lr_policy", "max_iter", "solver_mode")
_PHASES = ("TRAIN", "TEST")
_WEIGHTED = ("Convolution", "Deconvolution", "InnerProduct")
_JUDGING_NAME = re.compile(r"(Loss|Accuracy|Eval|Evaluate|Evaluation|HDF5Output)(?![a-z])")


@dataclass(frozen=True)
class Declared:
    """A layer as the text has it."""

    name: str
    type: str
    bottoms: list[str]
    tops: list[str]
    message: Message

    @property
    def origin(self) -> Origin:
        return self.message.origin

    @property
    def is_data(self) -> bool:
        """Every fork loads data in its own way, so any unknown layer that reads no blob counts."""
        return not (self.bottoms or self.type in KINDS or self.type == "Input")

    @property
    def is_judge(self) -> bool:
        """Whether it says that it is a loss or an evaluation: by its type, its Python class or a loss_weight."""
        if self.type in KINDS or not self.bottoms:
            return False
        name = self.message.child("python_param").string("layer", self.type)
        return bool(_JUDGING_NAME.search(name)) or any(self.message.numbers("loss_weight"))

    @property
    def is_training(self) -> bool:
        """Whether a `phase` field makes it behave as in training, even in a net that is being tested."""
        return self.message.choice("phase", _PHASES, "TEST") == "TRAIN"

    @property
    def is_source(self) -> bool:
        return self.is_data or self.type == "Input"


@dataclass(frozen=True)
class Net:
    layers: list[Declared]
    training_layers: list[Declared]
    training_blobs: frozenset[str]  # an input among these is a label, which inference does without


def inference_net(net: Message, inputs: Collection[str]) -> Net:
    """`inputs` are blobs that the user has given a shape, so they are no labels."""
    for key in _SOLVER_FIELDS:
        if key in net:
            raise net.error(key, f"{key} belongs in a solver file, not a network. Give the prototxt with the layers.")
    net.check_fields([*_NET_FIELDS.split(), *vendors.NET_FIELDS])
    if "layer" in net and "layers" in net:
        raise net.error("layers", "the file mixes `layer` with the older `layers`. Use one of the two throughout.")
    messages = net.children("layer") or net.children("layers")
    if not 0 < len(messages) <= MAX_LAYERS:
        raise net.error(None, f"a network must have from 1 to {MAX_LAYERS:,} layers, and this has {len(messages):,}.")
    stages = set(net.child("state").strings("stage"))  # Caffe sets the phase and the level itself, but keeps these
    kept = [message for message in messages if _runs_at_test(message, stages)]
    if "input" not in net and all("bottom" in message for message in kept):
        # A net that is only ever trained. Its data layers still say what it takes.
        kept = [message for message in messages if "bottom" not in message] + kept
    layers = [_declared(message) for message in (kept if "layer" in net else upgraded(kept))]
    return _without_training(layers, inputs)


def _declared(message: Message) -> Declared:
    name, tops = message.string("name", ""), message.strings("top")
    message = replace(message, origin=replace(message.origin, layer=name or next(iter(tops), "")))
    return Declared(name, _type(message), message.strings("bottom"), tops, message)


def _type(layer: Message) -> str:
    """A Python layer whose code is known goes by its module and class."""
    if (declared := layer.string("type")) != "Python":
        return declared
    code = ".".join(layer.child("python_param").string(key, "") for key in ("module", "layer"))
    return code if code in KINDS else declared


def _runs_at_test(layer: Message, stages: set[str]) -> bool:
    if "include" in layer and "exclude" in layer:
        raise layer.error("exclude", "a layer may have include rules or exclude rules, not both.")
    if "include" in layer:
        return any(_holds(rule, stages) for rule in layer.children("include"))
    return not any(_holds(rule, stages) for rule in layer.children("exclude"))


def _holds(rule: Message, stages: set[str]) -> bool:
    """In the state of inference: phase TEST and level 0."""
    rule.check_fields(["phase", "min_level", "max_level", "stage", "not_stage"])
    lowest, highest = (rule.integer(key, 0, least=-(2**31)) for key in ("min_level", "max_level"))
    in_stages = stages.issuperset(rule.strings("stage")) and stages.isdisjoint(rule.strings("not_stage"))
    return rule.choice("phase", _PHASES, "TEST") == "TEST" and lowest <= 0 <= highest and in_stages


def _in_front_of_weights(layers: list[Declared]) -> set[str]:
    """The blobs from which the input of a convolution or an inner product is computed."""
    blobs: set[str] = set()
    for layer in reversed(layers):
        if layer.type in _WEIGHTED or not blobs.isdisjoint(layer.tops):
            blobs.update(layer.bottoms)
    return blobs


def _without_training(layers: list[Declared], inputs: Collection[str]) -> Net:
    """Drops losses and evaluations, what is computed from them, and what only prepares their labels."""
    features = _in_front_of_weights(layers)
    from_losses: set[str] = set()
    from_labels: set[str] = set()
    judges, others = [], []
    for layer in layers:
        if (layer.is_judge and features.isdisjoint(layer.tops)) or not from_losses.isdisjoint(layer.bottoms):
            from_losses.update(layer.tops)
            judges.append(layer)
            continue
        if layer.is_data:
            photos = [top for top in layer.tops if top in features][:1] or layer.tops[:1]
            from_labels.update(set(layer.tops).difference(photos, inputs))
        elif layer.bottoms and from_labels.issuperset(layer.bottoms):
            from_labels.update(layer.tops)
        others.append(layer)

    # Labels may also have a data layer of their own, after that of the photos.
    loaded = [top for layer in others if layer.is_data for top in layer.tops]
    labels_apart = [top for top in loaded if top not in from_labels][1:]
    truths, raw = from_labels.union(labels_apart).difference(inputs), set(loaded)
    needed: set[str] = set()
    kept = []
    for layer in reversed(others):
        prepares_labels = judges and layer.bottoms and from_labels.issuperset(layer.bottoms)
        # An unknown layer that holds the net's results against labels is a loss, whatever its name.
        compares = layer.type not in KINDS and not (truths.isdisjoint(layer.bottoms) or raw.issuperset(layer.bottoms))
        if (prepares_labels or compares) and needed.isdisjoint(layer.tops):
            judges.append(layer)
        else:
            needed.update(layer.bottoms)
            kept.append(layer)
    labels = from_labels.union(*(layer.bottoms for layer in judges)) - needed
    return Net(kept[::-1], judges, frozenset(labels))
