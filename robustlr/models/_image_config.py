"""Reads the configuration of an image checkpoint, and refuses what we would compute wrongly."""

import dataclasses
import re
from typing import Any

from robustlr.models._heads import Names, names_in
from robustlr.models._hub import has_file, optional_json, read_json
from robustlr.models._resnet import Stages
from robustlr.models._settings import (
    HARMLESS,
    READER_VERSION,
    check_settings,
    file_of,
    number_in,
    refuse,
    size_in,
    well_formed,
    words,
)
from robustlr.models._vit import Sizes

VIT_SIZES = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "patch_size"

Statistics = tuple[float, ...]

_TIMM = {"resnet18": "resnet18", "resnet50": "resnet50", "vgg11": "vgg11-large", "vgg16": "vgg16-large"}
_TIMM_KNOWN = words("""
    architecture architectures num_classes num_features pretrained_cfg model_args id2label label_names
    label_descriptions do_pooling
""")
_TIMM_ARGUMENTS = words("num_classes img_size dynamic_img_size pretrained *drop_rate drop_path_rate zero_init_last")
# The size of pictures is the user's choice. The rest describes the weights.
_TIMM_PRETRAINED = words("""
    mean std label_names label_descriptions *input_size *crop_pct crop_mode interpolation pool_size num_classes
    first_conv classifier tag custom_load *url file state_dict hf_hub_* source architecture license description notes
    paper_* origin_*
""")
_VIT_KNOWN = words("""
    model_type architectures id2label image_size layer_norm_eps hidden_dropout_prob attention_probs_dropout_prob
    encoder_stride pooler_act pooler_output_size tie_word_embeddings
""")
_VIT_ONLY = {"hidden_act": ("gelu",), "num_channels": (3,), "qkv_bias": (True,), "is_causal": (False,)} | dict.fromkeys(
    ("is_decoder", "is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"), (False,)
)
# These choose what transformers' backbones give, and not what its classifiers see.
_BACKBONE = words("out_features out_indices stage_names apply_layernorm reshape_hidden_states")
_DINO_KNOWN = words("mlp_ratio layerscale_value drop_path_rate use_mask_token")
_RESNET_KNOWN = words("model_type architectures id2label embedding_size hidden_sizes depths")
_RESNET_ONLY = {"layer_type": ("basic", "bottleneck"), "hidden_act": ("relu",), "num_channels": (3,)} | dict.fromkeys(
    ("downsample_in_first_stage", "downsample_in_bottleneck"), (False,)
)
_HALVES, _IMAGENET = (0.5, 0.5), ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])  # Means and deviations.
_USUAL_SIZE = 224, 224
_PROCESSOR_KNOWN = words("""
    _* do_normalize image_mean image_std do_rescale rescale_factor do_resize size resample do_center_crop crop_size
    default_to_square do_convert_rgb data_format input_data_format return_tensors device disable_grouping
    image_processor_type feature_extractor_type processor_class crop_pct use_square_size
""")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What the configuration files say.

    Attributes:
        architecture: A zoo name.
        mean, std: Of each channel, for pixels in [0, 1].
        classes: The names of its classifier's logits, if it has any. `image_classes` also counts unnamed ones.
        epsilon, grid: A ViT's constant of normalisation, and the rows and columns of patches that it was trained on.
        sharp: Whether its positions are resized as in transformers, and not as in timm.
        size: The height and width of the pictures that its own preprocessing gives it.
    """

    source: str
    architecture: str
    mean: Statistics
    std: Statistics
    classes: Names = ()
    epsilon: float = 1e-6
    grid: tuple[int, int] | None = None
    sharp: bool = False
    reading: int = READER_VERSION
    size: tuple[int, int] = _USUAL_SIZE


def find_checkpoint(source: str, reading: int = READER_VERSION) -> Checkpoint:
    """Reads only the small configuration files."""
    config = read_json(source, "config.json")
    architecture = config.get("architecture") or config.get("model_type")
    vit = re.fullmatch(r"vit_(tiny|small|base|large)_patch([1-9]\d*)_\d+", str(architecture))
    with well_formed(file_of(source, "config.json")):
        if architecture == "vit":
            return _transformers_vit(source, config, reading)
        if architecture == "dinov2":
            return _dinov2(source, config, reading)
        if architecture == "resnet":
            return _transformers_resnet(source, config, reading)
        if vit:
            return _timm(source, f"vit-{vit[1][0]}{vit[2]}", config, reading, patch=int(vit[2]))
        if architecture in _TIMM:
            return _timm(source, _TIMM[architecture], config, reading)
    raise ValueError(
        f"model {source!r} has the architecture {architecture!r:.80}; pretrained weights load for timm's "
        f"{', '.join(_TIMM)}, for plain ViTs of timm or transformers, and for transformers' ResNet and DINOv2. Try "
        "timm/resnet18.a1_in1k."
    )


def _timm(source: str, architecture: str, config: dict[str, Any], reading: int, patch: int | None = None) -> Checkpoint:
    where, pretrained = file_of(source, "config.json"), config["pretrained_cfg"]
    mean, std = _statistics(where, pretrained["mean"], pretrained["std"])
    if reading == 1:
        return Checkpoint(source, architecture, mean, std, reading=1)
    pooling, arguments = {"global_pool": ("token" if patch else "avg",)}, config.get("model_args") or {}
    check_settings(where, config, HARMLESS + _TIMM_KNOWN, pooling | {"model_type": ("timm_wrapper",)})
    check_settings(f"{where}, in model_args,", arguments, _TIMM_ARGUMENTS, pooling | {"in_chans": (3,)})
    check_settings(f"{where}, in pretrained_cfg,", pretrained, _TIMM_PRETRAINED, {"label_offset": (0,)})
    size = arguments.get("img_size") or pretrained.get("input_size")
    return Checkpoint(source, architecture, mean, std, names_in(config), grid=_grid(size, patch), size=_sides(size))


def _transformers_vit(source: str, config: dict[str, Any], reading: int) -> Checkpoint:
    width, depth, heads, hidden, patch = (size_in(config, name) for name in VIT_SIZES)
    where, sizes = file_of(source, "config.json"), Sizes(width, depth, heads, hidden, patch)
    epsilon = number_in(config, "layer_norm_eps", 1e-12)
    mean, std, size = _read_processor(source, reading, _HALVES, config.get("image_size"))
    if reading == 1:
        return Checkpoint(source, sizes.name, mean, std, epsilon=epsilon, reading=1)
    only = _VIT_ONLY | {"head_dim": (sizes.width // sizes.heads,)}
    check_settings(where, config, [*HARMLESS, *_VIT_KNOWN, *VIT_SIZES], only)
    grid = _grid(config.get("image_size"), sizes.patch)
    return Checkpoint(source, sizes.name, mean, std, names_in(config), epsilon, grid, sharp=True, size=size)


def _dinov2(source: str, config: dict[str, Any], reading: int) -> Checkpoint:
    width, depth, heads = (size_in(config, name) for name in VIT_SIZES[:3])
    hidden = size_in({"mlp_ratio": int(width * number_in(config, "mlp_ratio", 4))}, "mlp_ratio")
    sizes = Sizes(width, depth, heads, hidden, size_in(config, "patch_size", 14), "dinov2")
    known = *HARMLESS, *_VIT_KNOWN, *VIT_SIZES, *_DINO_KNOWN, *_BACKBONE
    check_settings(file_of(source, "config.json"), config, known, _VIT_ONLY | {"use_swiglu_ffn": (False,)})
    mean, std, size = _read_processor(source, reading, _IMAGENET, config.get("image_size"))
    epsilon, grid = number_in(config, "layer_norm_eps", 1e-6), _grid(config.get("image_size"), sizes.patch)
    return Checkpoint(source, sizes.name, mean, std, names_in(config), epsilon, grid, sharp=True, size=size)


def _transformers_resnet(source: str, config: dict[str, Any], reading: int) -> Checkpoint:
    check_settings(file_of(source, "config.json"), config, [*HARMLESS, *_RESNET_KNOWN, *_BACKBONE], _RESNET_ONLY)
    widths, depths = (tuple(size_in({name: n}, name) for n in config[name]) for name in ("hidden_sizes", "depths"))
    if not widths or len(widths) != len(depths):
        raise TypeError("hidden_sizes and depths must each have one entry for every stage")
    stages = Stages(config.get("layer_type") or "bottleneck", size_in(config, "embedding_size", 64), widths, depths)
    mean, std, size = _read_processor(source, reading, _IMAGENET)
    return Checkpoint(source, stages.name, mean, std, names_in(config), size=size)


def _read_processor(
    source: str, reading: int, usual: tuple[Any, Any], size: Any = None
) -> tuple[Statistics, Statistics, tuple[int, int]]:
    """The mean, deviation and size of pictures. The `usual` statistics and `size` stand in for any that it lacks."""
    file = "preprocessor_config.json"
    if reading > 1 and not has_file(source, file):
        file = "processor_config.json"
    where, processor = file_of(source, file), optional_json(source, file)
    with well_formed(where):
        processor = processor.get("image_processor", processor)
        mean, std = _statistics(where, processor.get("image_mean") or usual[0], processor.get("image_std") or usual[1])
        if not processor.get("do_normalize", True):
            mean, std = (0.0,) * 3, (1.0,) * 3
        if reading == 1:
            return mean, std, _USUAL_SIZE
        check_settings(where, processor, _PROCESSOR_KNOWN, {"do_pad": (False,)})
        kind = processor.get("image_processor_type") or processor.get("feature_extractor_type") or "ViT"
        if not kind.startswith("ViT") and not {"image_mean", "image_std"} <= processor.keys():
            refuse(where, "image_processor_type", kind)  # Its defaults are others.
        # The processor takes pixels up to 255, and normalises them after this factor.
        white = 255 * (number_in(processor, "rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
        size = (processor.get("do_center_crop", True) and processor.get("crop_size")) or processor.get("size") or size
        return tuple(value / white for value in mean), tuple(value / white for value in std), _sides(size)


def _statistics(where: str, mean: Any, std: Any) -> tuple[Statistics, Statistics]:
    mean, std = (value if isinstance(value, list) else [value] for value in (mean, std))
    for name, values, low in (("mean", mean, -1e9), ("std", std, 0)):
        if len(values) not in (1, 3) or not all(low < value < 1e9 for value in values):
            raise ValueError(f"{where} is damaged: {values!r:.80} is no {name} for each of three colours.")
    return tuple(mean * (3 // len(mean))), tuple(std * (3 // len(std)))


def _grid(size: Any, patch: int | None) -> tuple[int, int] | None:
    if not (size and patch):
        return None
    height, width = _sides(size)
    return height // patch, width // patch


def _sides(size: Any) -> tuple[int, int]:
    """A size is written as one side, as a shape, or as a dictionary of sides."""
    if isinstance(size, dict):
        size = [size["height"], size["width"]] if size.get("height") else size.get("shortest_edge")
    if not size:
        return _USUAL_SIZE
    height, width = size[-2:] if isinstance(size, list) and len(size) > 1 else (size, size)
    return size_in({"height": height}, "height"), size_in({"width": width}, "width")
