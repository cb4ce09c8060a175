import csv
import json

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils.data import DataLoader
from typer.testing import CliRunner

from falsifier import Detections, Frames, InputError, Mix, Real, Rig, Setup, Space, export_frames, falsify
from falsifier.cli import app
from falsifier.loop.recording import record_episodes
from falsifier.scenarios.driving import Actor, Stage, driving
from falsifier.scenarios.driving.steering import compute_lane_offsets

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

SETTINGS = {"fog": (0, 0.2), "rain": 0, "speed": (55, 60), "sun_elevation": (30, 60), "exposure": (-0.5, 0.5)}
SHORT_RANGE_DETECTOR = """
from falsifier import Detections, load_detector

reference = load_detector(None, device="cpu")

def detect(frames):
    found = reference(frames)
    return Detections(found.boxes, found.scores * (found.boxes[..., 3] - found.boxes[..., 1] > 24), found.labels)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    (directory / "short_range.py").write_text(SHORT_RANGE_DETECTOR)
    setup = Setup("hidden-child", SETTINGS, rig=Rig(detector=f"{directory}/short_range.py:detect"))
    result = setup.run(budget=6, search="random", out=directory / "run")
    assert sum(each.blame == "perception" for each in result.counterexamples) >= 3
    return result


@pytest.fixture(scope="module")
def export_directory(run):
    options = ["--size", "320x180", "--frames", "3", "--variations", "5", "--ordinary", "0.25", "--maps", "--json"]
    done = CliRunner().invoke(app, ["export", str(run.folder), "--format", "coco", *options])
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["frames"] == len(list((run.folder / "coco/images").iterdir()))
    return run.folder / "coco"


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_labels_score_one_against_themselves_in_pycocotools(export_directory, kind):
    truth = COCO(export_directory / "train.json")
    keys = ("image_id", "category_id", "bbox")
    matches = [
        {key: a[key] for key in keys} | {"score": 1, "segmentation": truth.annToRLE(a)} for a in truth.anns.values()
    ]
    scoring = COCOeval(truth, truth.loadRes(matches), kind)
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)


def test_boxes_match_the_masks_to_the_pixel(export_directory):
    coco = COCO(export_directory / "train.json")
    assert len(coco.anns) > 20
    for each in coco.anns.values():
        mask, name = coco.annToMask(each), coco.imgs[each["image_id"]]["file_name"]
        rows, columns = np.nonzero(mask)
        assert each["bbox"] == [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
        assert each["area"] == len(rows) and 0 < each["visible"] <= 1 and each["distance"] > 0
        assert np.array_equal(np.array(Image.open(export_directory / "masks" / name)) == each["instance"], mask)
        assert Image.open(export_directory / "images" / name).size == (320, 180)


def test_counterexample_and_variations_share_one_split(run, export_directory):
    train, val = (json.loads((export_directory / f"{split}.json").read_text())["images"] for split in ("train", "val"))
    sources = [{image["counterexample"] for image in images} - {None} for images in (train, val)]
    assert all(sources) and not sources[0] & sources[1]
    assert sources[0] | sources[1] == {each.id for each in run.counterexamples if each.blame == "perception"}
    assert not {image["seed"] for image in train} & {image["seed"] for image in val}
    kinds = [image["kind"] for image in train]
    assert kinds.count("ordinary") == pytest.approx(len(train) / 4, abs=1) and "variation" in kinds
    for image in train:
        assert 0 <= image["scene"]["fog"] <= 0.2
    for source in sources[0]:
        times = sorted(i["time"] for i in train if i["counterexample"] == source and i["kind"] == "counterexample")
        assert 1 <= len(times) <= 3 and (np.diff(times) > 0.29).all()


def test_yolo_has_ultralytics_layout_and_the_same_boxes(run, tmp_path):
    counts = export_frames(run.folder, tmp_path, "yolo", Mix(frames=2))
    data = yaml.safe_load((tmp_path / "data.yaml").read_text())
    for split in ("train", "val"):
        images, coco = sorted((tmp_path / data[split]).iterdir()), COCO(tmp_path / f"{split}.json")
        assert len(images) == counts[split] > 0
        for image in images:
            rows = np.loadtxt(tmp_path / "labels" / split / f"{image.stem}.txt", ndmin=2)
            for (label, x, y, width, height), each in zip(rows, coco.imgToAnns[int(image.stem)], strict=True):
                assert data["names"][label] == coco.cats[each["category_id"]]["name"]
                box = np.array([x - width / 2, y - height / 2, width, height]) * [256, 128, 256, 128]
                assert box == pytest.approx(each["bbox"], abs=1e-3)


@pytest.mark.parametrize("validation", [0.2, 0])
def test_yolo_set_of_one_counterexample_has_validation_images(run, tmp_path, validation):
    selected = next(each.id for each in run.counterexamples if each.blame == "perception")
    counts = export_frames(run, tmp_path, "yolo", Mix(validation=validation), ids=[selected])
    data = yaml.safe_load((tmp_path / "data.yaml").read_text())
    assert all(list((tmp_path / data[split]).glob("*.png")) for split in ("train", "val"))
    train, val = (json.loads((tmp_path / f"{split}.json").read_text())["images"] for split in ("train", "val"))
    assert len(val) == counts["val"] == np.ceil(len(train) / 4 * bool(validation))
    assert not {image["seed"] for image in train} & {image["seed"] for image in val}


def test_export_runs_preflight_before_simulation(run, tmp_path):
    def detect_nothing(frames):
        return Detections(np.zeros((len(frames), 0, 4)), np.zeros((len(frames), 0)), np.zeros((len(frames), 0), int))

    with pytest.raises(InputError, match="detector"):
        export_frames(run, tmp_path, ids=[run.counterexamples[0].id], detector=detect_nothing)
    assert not list(tmp_path.iterdir())


def test_export_rejects_episodes_without_frames(tmp_path):
    scenario = driving(Space(gap=Real(-2, -1)), lambda scenes: Stage(15, [Actor("sedan", ahead=scenes["gap"])]))
    result = Setup(scenario, rig=Rig(detector="truth")).run(budget=1)
    with pytest.raises(InputError, match="would be empty"):
        export_frames(result, tmp_path, ids=[1])
    assert not list(tmp_path.iterdir())


def test_dataset_items_match_files(export_directory):
    frames, coco = Frames(export_directory), COCO(export_directory / "train.json")
    images, targets = next(iter(DataLoader(frames, batch_size=len(frames), collate_fn=frames.collate)))
    for image, target in zip(images, targets, strict=True):
        stored = np.array(Image.open(export_directory / "images" / coco.imgs[target["image_id"]]["file_name"]))
        assert np.array_equal((image * 255).round().permute(1, 2, 0), stored)
        for index, each in enumerate(coco.imgToAnns[target["image_id"]]):
            left, top, width, height = each["bbox"]
            assert target["boxes"][index].tolist() == [left, top, left + width, top + height]
            assert target["labels"][index] == each["category_id"]
            assert np.array_equal(target["masks"][index], coco.annToMask(each))
    with pytest.raises(InputError, match=r"test\.json"):
        Frames(export_directory, "test")


def test_export_selects_frames_with_influential_false_negatives(tmp_path):
    """The model sees a red car unless it is between 12 and 45 m away. Nothing needs doing until about 40 m."""

    def detect_intermittently(frames):
        red = frames[..., 0].astype(int) - frames[..., 1] > 60
        red &= frames[..., 1] < frames[..., 0] // 2  # excludes the brick walls
        boxes, scores = np.zeros((len(frames), 1, 4)), np.zeros((len(frames), 1))
        for index in np.flatnonzero(red.any((1, 2))):
            rows, columns = np.nonzero(red[index])
            boxes[index] = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            scores[index] = not 8 < np.ptp(columns) < 30
        return Detections(boxes, scores, np.zeros(scores.shape, int))

    scenario = driving(Space(gap=Real(90, 100)), lambda s: Stage(15, [Actor("sedan", ahead=s["gap"], colour="red")]))
    result = Setup(scenario, rig=Rig(detector=detect_intermittently)).run(budget=1)
    export_frames(result, tmp_path, mix=Mix(frames=3))
    distances = [each["distance"] for each in COCO(tmp_path / "train.json").anns.values()]
    assert len(distances) == 3 and all(12 < each < 50 for each in distances)


def test_lane_keeping_exports_its_targets(tmp_path):
    result = Setup("lane-keeping", rig=Rig(detector=lambda frames: np.full((len(frames), 3), 1.0))).run(budget=2)
    with pytest.warns(UserWarning, match="background"):
        export_frames(result, tmp_path, "yolo", Mix(frames=2, variations=2, validation=0))
    frames, subject = Frames(tmp_path), result.subject
    with (tmp_path / "train.csv").open() as file:
        table = list(csv.reader(file))[1:]
    assert len(table) == len(frames) > 4
    own = [index for index, image in enumerate(frames.images) if image["kind"] == "counterexample"]
    image = frames.images[own[0]]
    state = record_episodes(subject.system, subject.space.scenes([image["scene"]], [image["seed"]]))
    state = state.get_step(0, round(image["time"] * 10)).state
    assert torch.allclose(frames[own[0]][1], torch.tensor(compute_lane_offsets(state)[0]).float())
    assert [float(each) for each in table[own[0]][1:]] == image["targets"]
    assert np.array_equal(frames.read_pixels(own[0]), subject.system.renderer.render(state)[0])


def test_export_is_atomic_and_does_not_overwrite(run, export_directory, tmp_path):
    def interrupt_export(done, total):
        if done == 3:
            assert [each.name.startswith(".unfinished") for each in (tmp_path / "new/set").iterdir()] == [True]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_frames(run, tmp_path / "new/set", progress=interrupt_export)
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="already holds images"):
        export_frames(run, export_directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["coco", "--ordinary", "25"], "ordinary is a share"),
        (["coco", "--variations", "9999999"], "at most 1,000,000"),
        (["coco", "--candidates", "101"], "candidates must be at most 100"),
        (["yolo", "--size", "big"], "WIDTHxHEIGHT"),
        (["yolo", "--id", "999"], "no counterexample 999"),
        (["csv", "--variations", "2"], "--variations applies to coco and yolo"),
    ],
)
def test_invalid_option_is_named_in_error(run, tmp_path, options, message):
    done = CliRunner().invoke(app, ["export", str(run.folder), "--out", str(tmp_path), "--format", *options])
    assert done.exit_code == 2 and message in done.output and not list(tmp_path.iterdir())


def test_export_rejects_run_without_perception_failures(tmp_path):
    with pytest.raises(InputError, match="no camera"):
        export_frames(falsify(lambda s: {"time": [0], "y": s["x"][:, None]}, Space(x=Real(0, 1)), "y < 0"), tmp_path)
    with pytest.raises(InputError, match="blamed on perception"):
        export_frames(Setup("stopped-car", rig=Rig(detector="truth")).run(budget=2), tmp_path)
