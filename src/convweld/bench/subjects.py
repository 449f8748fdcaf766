"""The real models of the coverage sweep: how each is built, and how it is called."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from convweld.bench import inputs, miniatures, tasks, yolo, zoo
from convweld.bench.conditioning import steadied
from convweld.bench.errors import require
from convweld.bench.subject import BATCH, SIDE, Subject
from convweld.fusion.recognize import is_norm

_MOST_PARAMETERS = 150e6  # two copies with their gradients, in float64, take 32 bytes a parameter
# The other packages of the sweep are imported when the zoo looks up a name.
_EXTRAS = {"transformers": "bench", "diffusers": "bench", "monai": "bench", "dynamic_network_architectures": "nnunet"}
_TIMM = (
    "convmixer_768_32", "convnext_atto", "cspresnet50", "darknet53", "densenet121", "dla34", "dpn68", "ecaresnet26t",
    "edgenext_xx_small", "efficientnet_b0", "efficientvit_b0", "fastvit_t8", "ghostnet_050", "ghostnetv2_100",
    "hgnetv2_b0", "hrnet_w18_small", "inception_next_atto", "inception_v4", "lcnet_050", "legacy_xception",
    "levit_conv_128s", "mixnet_s", "mobilenetv3_small_100", "mobilenetv4_conv_small", "mobileone_s0", "mobilevit_xxs",
    "nf_resnet26", "pnasnet5large", "regnety_002", "regnetz_005", "repvgg_a0", "repvit_m0_9", "res2net50_26w_4s",
    "resnest14d", "resnet26d", "resnetv2_50", "rexnet_100", "selecsls42", "seresnet18", "skresnet18", "starnet_s050",
    "tf_efficientnet_b0", "tresnet_m", "vovnet39a",
)  # fmt: skip
_SEGMENTERS = ("deeplabv3_mobilenet_v3_large", "fcn_resnet50", "lraspp_mobilenet_v3_large")
_SMP = (
    "deeplabv3-resnet18", "deeplabv3plus-resnet18", "fpn-resnet18", "linknet-resnet18", "manet-resnet18",
    "pan-resnet18", "pspnet-resnet18", "segformer-mit_b0", "unet-efficientnet-b0", "unet-mobilenet_v2", "unet-resnet34",
    "unetplusplus-resnet18", "upernet-resnet18",
)  # fmt: skip
_YOLO = (
    "yolov3-tiny", "yolov5n", "yolov6n", "yolov8n", "yolov8n-ghost", "yolov9t", "yolov10n", "yolo11n", "yolo11n-obb",
    "yolo11n-pose", "yolo11n-seg", "yolo12n", "yolo26n",
)  # fmt: skip


def _detect(model: nn.Module, images: Tensor) -> dict[str, Tensor]:
    targets = [
        {**target, "masks": (image > 0).byte()} for target, image in zip(tasks.boxes(images), images, strict=True)
    ]
    return model(list(images), targets)


def _vision_detector(name: str, **options: int) -> Subject:
    def build() -> nn.Module:
        torch.manual_seed(0)
        sides = {} if name.startswith("ssd") else {"min_size": SIDE, "max_size": SIDE}
        get_model = require("torchvision").models.get_model
        return steadied(get_model(name, weights_backbone=None, num_classes=tasks.CLASSES, **sides, **options))

    return Subject(name, build, _detect)


@torch.no_grad()
def _with_statistics(model: nn.Module) -> nn.Module:
    """A new frozen norm changes nothing, so that leaving one out would go unseen."""
    for norm in model.modules():
        if is_norm(norm) and not isinstance(norm, nn.BatchNorm2d):
            for name, buffer in norm.named_buffers():
                buffer.uniform_(*{"weight": (0.4, 0.6), "running_var": (0.5, 2.0)}.get(name, (-0.5, 0.5)))
    return model


def _transformers(name: str, architecture: str, outputs: Sequence[str], **settings: int) -> Subject:
    def build() -> nn.Module:
        model_class = getattr(require("transformers", extra="bench"), architecture)
        torch.manual_seed(0)
        return steadied(_with_statistics(model_class(model_class.config_class(**settings)).train()))

    def call(model: nn.Module, images: Tensor) -> list[Tensor]:
        found = model(images)
        return [found[key] for key in outputs]

    return Subject(f"transformers/{name}", build, call)


def _detr(name: str, family: str) -> Subject:
    """With its usual backbone, and a transformer of few layers."""
    settings = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 20}
    return _transformers(name, f"{family}ForObjectDetection", ("logits", "pred_boxes"), **settings)


def _ultralytics_detr() -> nn.Module:
    torch.manual_seed(0)
    return steadied(yolo.library().nn.tasks.RTDETRDetectionModel("rtdetr-l.yaml", verbose=False).train())


_OTHERS = (
    Subject(
        "fasterrcnn_resnet50_fpn", functools.partial(tasks.faster_rcnn, SIDE, box_batch_size_per_image=16), _detect
    ),
    _vision_detector("fasterrcnn_mobilenet_v3_large_fpn", box_batch_size_per_image=16),
    _vision_detector("maskrcnn_resnet50_fpn_v2", box_batch_size_per_image=16),
    _vision_detector("retinanet_resnet50_fpn"),
    _vision_detector("fcos_resnet50_fpn"),
    _vision_detector("ssdlite320_mobilenet_v3_large"),
    Subject("deeplabv3_resnet50", tasks.deeplab),
    _transformers("resnet", "ResNetForImageClassification", ("logits",)),
    _detr("detr", "Detr"),
    _detr("conditional_detr", "ConditionalDetr"),
    _detr("deformable_detr", "DeformableDetr"),
    _detr("rt_detr", "RTDetr"),
    _detr("rt_detr_v2", "RTDetrV2"),
    _detr("d_fine", "DFine"),
    Subject("ultralytics/rtdetr-l", _ultralytics_detr, lambda model, images: model(images)[:4]),
    *miniatures.SUBJECTS,
)


def _from_zoo(name: str) -> Subject:
    takes = zoo.input_of(name)
    sample = None if takes == inputs.IMAGES else takes.shape(BATCH, SIDE)[1:]
    return Subject(name, lambda: steadied(zoo.create(name, classes=10)), sample=sample)


def _is_small(name: str) -> bool:
    return require("torchvision").models.get_model_weights(name).DEFAULT.meta["num_params"] <= _MOST_PARAMETERS


def named(names: Sequence[str]) -> list[Subject]:
    """With no names, the whole sweep. An unknown name raises, and so does a package that the whole sweep lacks."""
    others = {subject.name: subject for subject in _OTHERS}
    if not names:
        for module, extra in _EXTRAS.items():
            require(module, extra=extra)
        models = require("torchvision").models
        names = [*filter(_is_small, models.list_models(module=models)), *others, *_SEGMENTERS]
        for package, members in ("timm", _TIMM), ("smp", _SMP), ("ultralytics", _YOLO):
            names += [f"{package}/{name}" for name in members]
    return [others.get(name) or _from_zoo(name) for name in names]
