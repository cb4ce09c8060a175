"""Hugging Face and torchvision models give what their own libraries give."""

import hashlib
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image

from falsifier.errors import InputError
from falsifier.loop.detections import compute_iou
from falsifier.loop.system_config import Rig
from falsifier.models.loader import load_perception
from falsifier.run_config import Setup

SSD = "torchvision:ssdlite320_mobilenet_v3_large"


def load_model(source, outputs=None, **options):
    return load_perception(source, "detector", outputs, "cpu", options)


def make_resnet_config(**overrides):
    from transformers import ResNetConfig

    return ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic", **overrides)


@pytest.fixture
def detr(tmp_path):
    from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor

    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = DetrConfig(
        backbone_config=make_resnet_config(), num_queries=4, id2label={0: "car", 1: "pedestrian"}, **sizes
    )
    model = DetrForObjectDetection(config).eval()
    processor = DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    return model, processor


def test_hugging_face_detector_matches_library_output(frames, tmp_path, detr):
    model, processor = detr
    with torch.no_grad():
        output = model(**processor(images=Image.fromarray(frames[2]), return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, 0, [(48, 96)])
    order = expected["scores"].argsort(descending=True, stable=True)
    detections = load_model(f"hf:{tmp_path}", threshold="0")(frames)
    np.testing.assert_allclose(detections.boxes[2], expected["boxes"][order].numpy().clip(0, [96, 48] * 2), atol=1e-3)
    assert detections.labels[2].tolist() == (2 * expected["labels"][order]).tolist()


@pytest.mark.parametrize("family", ["Detr", "RTDetr", "Yolos", "DeformableDetr", "ConditionalDetr"])
@pytest.mark.parametrize("pads", [True, False])
def test_hugging_face_box_equals_training_annotation(tmp_path, detr, monkeypatch, family, pads):
    """The model returns the target that the processor makes for training, so the box must be the annotation's."""
    import transformers

    padding = {"do_pad": True, "pad_size": {"height": 64, "width": 64}} if pads else {}
    processor = getattr(transformers, f"{family}ImageProcessor")(size={"max_height": 64, "max_width": 64}, **padding)
    processor.save_pretrained(tmp_path)
    annotation = {"bbox": [56, 34, 16, 12], "category_id": 0, "area": 192, "iscrowd": 0}
    annotations = {"image_id": 0, "annotations": [annotation]}
    (target,) = processor(images=Image.new("RGB", (128, 64)), annotations=annotations, return_tensors="pt")["labels"]
    output = SimpleNamespace(logits=torch.tensor([[[9.0, -9]]]), pred_boxes=target["boxes"][None])
    monkeypatch.setattr(type(detr[0]), "forward", lambda *arguments, **keywords: output)
    detections = load_model(f"hf:{tmp_path}")(np.zeros((1, 64, 128, 3), np.uint8))
    np.testing.assert_allclose(detections.boxes[0], [[56, 34, 72, 46]], atol=0.01)


def test_hugging_face_requires_complete_safetensors(tmp_path, detr):
    from safetensors.torch import load_file, save_file

    weights = load_file(tmp_path / "model.safetensors")
    save_file({name: tensor for name, tensor in weights.items() if "class_labels" not in name}, tmp_path / "part")
    torch.save(weights, tmp_path / "pytorch_model.bin")
    (tmp_path / "part").replace(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="would be random"):
        load_model(f"hf:{tmp_path}")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        load_model(f"hf:{tmp_path}")
    with pytest.raises(InputError, match="no directory"):
        load_model(f"hf:{tmp_path}/absent")


def test_hugging_face_code_is_not_run(tmp_path, detr):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(InputError, match="custom code"):
        load_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_hugging_face_regressor_returns_output_shape(frames, tmp_path):
    from transformers import ConvNextImageProcessor, ResNetForImageClassification

    ResNetForImageClassification(make_resnet_config(num_labels=3)).save_pretrained(tmp_path)
    ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    assert load_model(f"hf:{tmp_path}", 3)(frames).shape == (3, 3)


@pytest.fixture
def ssd(tmp_path):
    from torchvision.models import get_model

    model = get_model(SSD.partition(":")[2], weights_backbone=None, num_classes=2).eval()
    torch.save(model.state_dict(), tmp_path / "ssd.pth")
    return model


def test_torchvision_detector_matches_library_output(frames, tmp_path, ssd):
    with torch.no_grad():
        (expected,) = ssd([torch.tensor(frames[0]).permute(2, 0, 1) / 255])
    detections = load_model(SSD, weights=tmp_path / "ssd.pth", classes="background,car", threshold="0")(frames[:1])
    np.testing.assert_allclose(detections.boxes[0], expected["boxes"], atol=1e-3)
    with pytest.raises(InputError, match="classes="):
        load_model(SSD, weights=tmp_path / "ssd.pth")
    torch.save(torch.nn.ReLU(), tmp_path / "whole.pth")
    with pytest.raises(InputError, match="state_dict"):
        load_model(SSD, weights=tmp_path / "whole.pth", classes="background,car")


@pytest.mark.slow
def test_published_torchvision_file_needs_no_classes(tmp_path, monkeypatch):
    from torchvision.models import get_model, get_model_weights

    name, path = SSD.partition(":")[2], tmp_path / "downloaded.pth"
    torch.save(get_model(name, weights_backbone=None).state_dict(), path)
    published = get_model_weights(name).DEFAULT
    monkeypatch.setattr(published.value, "url", f"ssdlite-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")
    assert load_model(SSD, weights=path).options.classes[:4] == ("__background__", "person", "bicycle", "car")


def test_torchvision_regressor_returns_output_shape(frames, tmp_path):
    from torchvision.models import squeezenet1_1

    torch.save(squeezenet1_1(num_classes=3).state_dict(), tmp_path / "lane.pth")
    model = load_model("torchvision:squeezenet1_1", 3, weights=tmp_path / "lane.pth", pixels="imagenet", channels="rgb")
    assert model(frames).shape == (3, 3)


def test_torchvision_unknown_name_or_failed_download_raises(tmp_path, monkeypatch):
    def raise_url_error(*arguments, **keywords):
        raise URLError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", raise_url_error)
    with pytest.raises(InputError, match=r"Could not download .*weights=FILE"):
        load_model(SSD)
    with pytest.raises(InputError, match="Did you mean 'retinanet_resnet50_fpn'"):
        load_model("torchvision:retinanet_resnet50")


@pytest.mark.slow
def test_detr_finds_the_nominal_car():
    rig = Rig(detector="hf:facebook/detr-resnet-50", camera={"size": "640x360"})
    evaluator = Setup("stopped-car", rig=rig).build()
    evaluator.preflight()
    states = []
    evaluator.system.replace_perception()(evaluator.space.nominal(), lambda rows, state, seen: states.append(state))
    state = states[len(states) // 2]
    detections, truth = evaluator.system.compute_percepts(state), evaluator.system.renderer.render_labels(state)
    assert compute_iou(detections.boxes[detections.valid & (detections.labels == 0)], truth.boxes[0]).max() > 0.5
