"""From a prototxt's tree to the layers that inference runs."""

from dataclasses import dataclass, replace

from convchain.importers.caffe.kinds import KINDS
from convchain.importers.caffe.legacy import upgraded
from convchain.importers.caffe.message import Message
from convchain.importers.files import MAX_LAYERS
from convchain.ir import Origin

_NET_FIELDS = "name layer layers input input_dim input_shape state force_backward debug_info mem_param"
_SOLVER_FIELDS = ("net", "train_net", "test_net", "net_param", "base_lr", "lr_policy", "max_iter", "solver_mode")
_PHASES = ("TRAIN", "TEST")
_TRAINING_TYPES = ("Loss", "Accuracy", "HDF5Output", "DetectionEvaluate")  # by how their names end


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
        return self.type.endswith("Data") and not self.bottoms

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


def inference_net(net: Message) -> Net:
    for key in _SOLVER_FIELDS:
        if key in net:
            raise net.error(key, f"{key} belongs in a solver file, not a network. Give the prototxt with the layers.")
    net.check_fields(_NET_FIELDS.split())
    if "layer" in net and "layers" in net:
        raise net.error("layers", "the file mixes `layer` with the older `layers`. Use one of the two throughout.")
    messages = net.children("layer") or net.children("layers")
    if not 0 < len(messages) <= MAX_LAYERS:
        raise net.error(None, f"a network must have from 1 to {MAX_LAYERS:,} layers, and this has {len(messages):,}.")
    stages = set(net.child("state").strings("stage"))  # Caffe sets the phase and the level itself, but keeps these
    kept = [message for message in messages if _runs_at_test(message, stages)]
    return _without_training([_declared(message) for message in (kept if "layer" in net else upgraded(kept))])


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


def _without_training(layers: list[Declared]) -> Net:
    """Drops losses and accuracies, what is computed from them, and what only prepares their labels."""
    from_losses: set[str] = set()
    from_labels: set[str] = set()
    judges, others = [], []
    for layer in layers:
        if layer.type.endswith(_TRAINING_TYPES) or not from_losses.isdisjoint(layer.bottoms):
            from_losses.update(layer.tops)
            judges.append(layer)
            continue
        if layer.is_data:
            from_labels.update(layer.tops[1:])
        elif layer.bottoms and from_labels.issuperset(layer.bottoms):
            from_labels.update(layer.tops)
        others.append(layer)

    needed: set[str] = set()
    kept = []
    for layer in reversed(others):
        if judges and layer.bottoms and from_labels.issuperset(layer.bottoms) and needed.isdisjoint(layer.tops):
            judges.append(layer)
        else:
            needed.update(layer.bottoms)
            kept.append(layer)
    labels = from_labels.union(*(layer.bottoms for layer in judges)) - needed
    return Net(kept[::-1], judges, frozenset(labels))
