"""The table of section kinds: which forks have each, and which keys they read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convchain.importers.darknet.network import Network
    from convchain.importers.darknet.section import Section
    from convchain.ir import Node

type Build = Callable[["Section", "Network", "Node"], "Node"]

# Forks, by the sections that they have.
ORIGINAL = ("alexeyab", "pjreddie")
MODERN = ("alexeyab", "hank")
DARKNET = (*ORIGINAL, "hank")
# The trainers that read cfgs into PyTorch: WongKinYiu's yolor and PyTorch_YOLOv4, and Ultralytics' yolov3 of 2020.
YOLOR = ("yolor",)
PYTORCH = (*YOLOR, "ultralytics")

# Why these are never computed. Those that are in KINDS may stand where no output depends on them.
UNSUPPORTED = {
    **dict.fromkeys(
        ("rnn", "gru", "lstm", "crnn", "conv_lstm", "history"),
        "is recurrent: it keeps state between frames. Only feed-forward networks convert.",
    ),
    **dict.fromkeys(("contrastive", "iseg"), "is a training aid, on which no output may depend."),
}
# Sections of other programs that read cfgs, and whose they are.
FOREIGN = {
    name: owner
    for owner, names in {
        "the darknet.CG fork": "channel_split",
        "NVDLA's fork of Darknet": "odla",
        "YOLOR's PyTorch code": (
            "implicit_cat implicit_add_2d implicit_mul_2d implicit_cat_2d shift_channels_2d control_channels_2d "
            "alternate_channels alternate_channels_2d select_channels select_channels_2d route2 route3 dwt jde "
            "deformableconvolutional"
        ),
    }.items()
    for name in names.split()
}

# Keys that change neither inference nor the layout of the weights.
TRAINING_KEYS = (
    "stopbackward onlyforward learning_rate dont_update burnin_update train_only_bn clip grad_centr "
    "assisted_excitation sway rotate stretch stretch_sway angle dot stream wait_stream reverse smooth dontsave"
)
NET_TRAINING_KEYS = (
    "batch subdivisions time_steps momentum decay learning_rate learning_rate_min burn_in max_batches max_epochs "
    "policy steps step scales scale seq_scales power gamma sgdr_cycle sgdr_mult adam b1 b2 eps angle aspect "
    "saturation exposure hue blur flip gaussian_noise mixup cutmix mosaic mosaic_bound min_crop max_crop "
    "min_ratio max_ratio center random notruth clip resize_step label_smooth_eps ema_alpha loss_scale track "
    "augment_speed sequential_subdivisions init_sequential_subdivisions try_fix_nan dynamic_minibatch "
    "optimized_memory workspace_size_limit_mb adversarial_lr attention contrastive contrastive_jit_flip "
    "contrastive_color unsupervised max_chart_loss use_cuda_graph weights_reject_freq equidistant_point "
    "badlabels_rejection_percentage num_sigmas_reject_badlabels"
)


@dataclass(frozen=True)
class Kind:
    name: str
    build: Build
    aliases: tuple[str, ...]
    forks: tuple[str, ...]
    keys: tuple[str, ...]  # read by every Darknet that has the section
    modern_keys: tuple[str, ...]  # read by AlexeyAB and hank alone
    pjreddie_keys: tuple[str, ...]
    pytorch_keys: tuple[str, ...]  # those of the above that the PyTorch trainers take
    inert_keys: frozenset[str]

    @property
    def all_keys(self) -> tuple[str, ...]:
        return self.keys + self.modern_keys + self.pjreddie_keys

    def keys_of(self, dialect: str) -> tuple[str, ...]:
        if dialect in PYTORCH:
            return self.pytorch_keys
        return self.keys + (self.pjreddie_keys if dialect == "pjreddie" else self.modern_keys)


KINDS: dict[str, Kind] = {}


def layer(
    names: str,
    keys: str = "",
    *,
    modern_keys: str = "",
    pjreddie_keys: str = "",
    pytorch_keys: str | None = None,
    inert_keys: str = "",
    forks: tuple[str, ...] = DARKNET,
) -> Callable[[Build], Build]:
    """Register a section under its name and aliases. The function's docstring goes into the manual."""

    def register(build: Build) -> Build:
        name, *aliases = names.split()
        shared, modern, pjreddie = (tuple(text.split()) for text in (keys, modern_keys, pjreddie_keys))
        pytorch = shared if pytorch_keys is None else tuple(pytorch_keys.split())
        inert = frozenset(f"{TRAINING_KEYS} {inert_keys}".split())
        kind = Kind(name, build, tuple(aliases), forks, shared, modern, pjreddie, pytorch, inert)
        KINDS.update(dict.fromkeys((alias.lower() for alias in names.split()), kind))
        return build

    return register
