"""Small blocks from detection and segmentation packages, on our kernels, against stock."""

import pytest
import torch
from torch import nn

import convweld as cw
from convweld.fusion.recognize import is_norm
from tests.support.training import assert_step_conforms, feature_map, randomized


class Called(nn.Module):
    """A block that takes or gives several maps, as a function of maps to one tensor."""

    def __init__(self, block, call):
        super().__init__()
        self.block, self.call = block, call

    def forward(self, *maps):
        return torch.cat([out.flatten(1) for out in self.call(self.block, *maps)], 1)


def ultralytics(name, *arguments, **options):
    return getattr(pytest.importorskip("ultralytics.nn.modules"), name)(*arguments, **options)


def yolo_block(name, *arguments, **options):
    return lambda: (ultralytics(name, *arguments, **options), [(3, 16, 6, 5)])


def yolo11_sppf():
    block = ultralytics("SPPF", 16, 16)
    block.cv1.act = nn.SiLU()  # as the package does when it builds that model
    return block, [(3, 16, 6, 5)]


def yolo_neck():
    layers = nn.ModuleList([nn.Upsample(scale_factor=2), ultralytics("Concat"), ultralytics("Conv", 24, 8, 3)])
    return Called(layers, lambda each, x, skip: [each[2](each[1]([each[0](x), skip]))]), [(2, 16, 3, 2), (2, 8, 6, 4)]


def unet_decoder():
    block = pytest.importorskip("segmentation_models_pytorch.decoders.unet.decoder").UnetDecoderBlock(16, 8, 8)
    return Called(block, lambda block, x, skip: [block(x, *skip.shape[2:], skip)]), [(2, 16, 3, 3), (2, 8, 6, 5)]


def linknet_decoder():
    """Wide, since its cancelled bias gradient is all rounding: the size of eight values varies twofold by chance."""
    block = pytest.importorskip("segmentation_models_pytorch.decoders.linknet.decoder").DecoderBlock(256, 8)
    return Called(block, lambda block, x, skip: [block(x, skip)]), [(2, 256, 3, 3), (2, 8, 6, 6)]


def feature_pyramid():
    block = pytest.importorskip("torchvision").ops.FeaturePyramidNetwork([8, 16], 8, norm_layer=nn.BatchNorm2d)
    return Called(block, lambda block, a, b: block({"a": a, "b": b}).values()), [(2, 8, 7, 6), (2, 16, 4, 3)]


def atrous_pyramid():
    block = pytest.importorskip("torchvision").models.segmentation.deeplabv3.ASPP(8, [3], 8)
    block.project[-1].p = 0.0
    return block, [(6, 8, 5, 4)]


def dense_block():
    densenet = pytest.importorskip("torchvision").models.densenet
    return nn.Sequential(densenet._DenseBlock(2, 8, 1, 8, 0.0), densenet._Transition(24, 8)), [(2, 8, 6, 4)]


def rt_detr_rep_block():
    library = pytest.importorskip("transformers.models.rt_detr.modeling_rt_detr")
    return library.RTDetrRepVggBlock(library.RTDetrConfig(encoder_hidden_dim=8)), [(2, 8, 5, 4)]


def detr_frozen_norm():
    norm = pytest.importorskip("transformers.models.detr.modeling_detr").DetrFrozenBatchNorm2d(8)
    return nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), norm, nn.ReLU()), [(2, 8, 5, 4)]


BLOCKS = {
    "C3k2": yolo_block("C3k2", 16, 16),
    "ADown": yolo_block("ADown", 16, 16),
    **{
        build.__name__: build
        for build in (
            yolo11_sppf, yolo_neck, unet_decoder, linknet_decoder, feature_pyramid, atrous_pyramid, dense_block,
            rt_detr_rep_block, detr_frozen_norm,
        )
    },
}  # fmt: skip
# A later norm cancels this bias, so that its true gradient is zero.
CANCELLED = {"linknet_decoder": ["block.block.1.0.bias"]}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_real_block_is_one_graph_and_agrees_with_stock(name):
    block, shapes = BLOCKS[name]()
    block, maps = randomized(block), [feature_map(*shape) for shape in shapes]
    calls = assert_step_conforms(block, *maps, pooled=CANCELLED.get(name, ()))
    norms = [call.backend for call in calls if (call.op, call.direction) == ("batch_norm", "forward")]
    assert norms == ["triton"] * sum(map(is_norm, block.modules()))
    assert "Captured as 1 graph." in str(cw.explain(cw.fuse(block), *maps))
