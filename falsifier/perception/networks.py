"""The architectures of the reference models. Each takes (B, 128, 256, 3) uint8 frames."""

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HEIGHT = 256, 128
STRIDE = 8
"""The detector predicts one box for each cell of STRIDE x STRIDE pixels."""

CLASSES = 4
"""The detector predicts the first four of CATEGORIES."""


class ConvBatchNormReLU(nn.Module):
    """Convolution, batch normalisation and ReLU."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, (size - stride + 1) // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x)).relu_()


class PackedConv(nn.Module):
    """A convolution and an optional ReLU, as one oneDNN call on weights that are reordered in advance.

    This is the only use of the private `torch.ops.mkldnn` operators. `nn.Conv2d` selects its kernel by batch size and
    thread count, and its outputs for the detector differ in the last bits, which would change the traces of a seed.
    """

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        geometry, typical_shape = (conv.padding, conv.stride, conv.dilation, conv.groups), [8, conv.in_channels, 16, 32]
        weight = torch.ops.mkldnn._reorder_convolution_weight(conv.weight.detach(), *geometry, typical_shape)
        self._arguments = (weight, conv.bias.detach() if conv.bias is not None else None, *geometry)
        self._activation = "relu" if relu else "none"

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(x, *self._arguments, self._activation, [], "")


def optimise_for_inference(network: nn.Module, device: torch.device) -> nn.Module:
    """Fuse each batch normalisation into its convolution, in place. `network` can then no longer be trained."""
    network.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    uses_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    for name, child in list(network.named_children()):
        if isinstance(child, ConvBatchNormReLU):
            conv = nn.utils.fuse_conv_bn_eval(child.conv, child.norm)
            setattr(
                network,
                name,
                PackedConv(conv, relu=True) if uses_onednn else nn.Sequential(conv, nn.ReLU(inplace=True)),
            )
        elif isinstance(child, nn.Conv2d) and uses_onednn:
            setattr(network, name, PackedConv(child, relu=False))
        else:
            optimise_for_inference(child, device)
    return network


def standardise_frames(frames: Tensor) -> Tensor:
    """Return `frames` as (B, 3, H, W) floats, each normalised by its own mean and standard deviation."""
    # Integer sums are exact, and so do not depend on how the batch is split among threads.
    sample = frames[:, 4::8, 4::8].flatten(1).long()
    mean = sample.sum(1) / sample.shape[1]
    variance = (sample * sample).sum(1) / sample.shape[1] - mean * mean
    gain = torch.rsqrt(variance.clamp(min=0) + 25)
    return frames.float().sub_(mean[:, None, None, None]).mul_(gain[:, None, None, None]).permute(0, 3, 1, 2)


class DetectorNetwork(nn.Module):
    """A small feature pyramid. Its output is (B, cells, 5 + CLASSES): objectness, a box, and class logits."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            ConvBatchNormReLU(3, 16, 4, 2),
            ConvBatchNormReLU(16, 32, 4, 2),
            ConvBatchNormReLU(32, 48, 4, 2),
            ConvBatchNormReLU(48, 48),
        )
        self.middle = nn.Sequential(ConvBatchNormReLU(48, 80, 3, 2), ConvBatchNormReLU(80, 80))
        self.coarse = nn.Sequential(
            ConvBatchNormReLU(80, 80, 3, 2), ConvBatchNormReLU(80, 80), ConvBatchNormReLU(80, 80)
        )
        self.lateral = ConvBatchNormReLU(80, 48, 1)
        self.head = nn.Sequential(ConvBatchNormReLU(48, 48), ConvBatchNormReLU(48, 48, 1))
        self.out = nn.Conv2d(48, 5 + CLASSES, 1)
        nn.init.normal_(self.out.weight, std=0.01)
        assert self.out.bias is not None
        self.out.bias.data = torch.tensor([-4.0] + [0.0] * (4 + CLASSES))

    def forward(self, frames: Tensor) -> Tensor:
        fine = self.fine(standardise_frames(frames))
        middle = self.middle(fine)
        middle = middle + functional.interpolate(self.coarse(middle), scale_factor=2)
        features = self.head(fine + functional.interpolate(self.lateral(middle), scale_factor=2))
        with torch.autocast(frames.device.type, enabled=False):  # boxes need more than bfloat16's 8 bits
            return self.out(features.float()).permute(0, 2, 3, 1).flatten(1, 2)


def cell_centres(cells: Tensor) -> Tensor:
    """Return the centres of the detector's grid cells.

    Args:
        cells: Integer cell indices of any shape, in row-major order over the 16 x 32 grid.

    Returns:
        Shape (..., 2): x and y, in pixels of the 256x128 input.
    """
    return (torch.stack([cells % (WIDTH // STRIDE), cells // (WIDTH // STRIDE)], -1) + 0.5) * STRIDE


def boxes_from(outputs: Tensor, centres: Tensor) -> Tensor:
    """Decode the outputs of `DetectorNetwork` into boxes.

    Args:
        outputs: Shape (..., 5 + CLASSES). Columns 1 and 2 are the centre's offset, in units that grow with the box's
            size. Columns 3 and 4 are the log of the width and height.
        centres: Shape (..., 2), from `cell_centres`, in pixels.

    Returns:
        Shape (..., 4): left, top, right and bottom, in pixels of the 256x128 input.
    """
    size = (outputs[..., 3:5].clamp(-3, 3.5)).exp() * 2 * STRIDE
    middle = centres + outputs[..., 1:3] * (STRIDE / 2 + size.detach() / 8)
    return torch.cat([middle - size / 2, middle + size / 2], -1)


class RegressorNetwork(nn.Module):
    """Regresses `outputs` values from a frame, such as the lane's lateral offsets."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            ConvBatchNormReLU(3, 32, 6, 4),
            ConvBatchNormReLU(32, 48, 3, 2),
            ConvBatchNormReLU(48, 48),
            ConvBatchNormReLU(48, 64, 3, 2),
            ConvBatchNormReLU(64, 64),
            ConvBatchNormReLU(64, 32, 3, 2),
        )
        # Convolutions replace dense layers, whose sums would depend on the size of the batch.
        self.head = nn.Sequential(nn.Conv2d(32, 96, (HEIGHT // 32, WIDTH // 32)), nn.ReLU())
        self.out = nn.Parameter(torch.zeros(outputs, 96))

    def forward(self, frames: Tensor) -> Tensor:
        features = self.head(self.features(standardise_frames(frames))).flatten(1).float()
        return (features[:, None] * self.out).sum(-1)
