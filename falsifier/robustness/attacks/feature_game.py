"""A game of two players over an image's SIFT features, played by Monte Carlo tree search (Wicker et al., 2018)."""

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.method import MethodOutput, check_fields, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer

_SIFT_SIDE = 128  # images are scaled to this shorter side: SIFT finds next to nothing in a smaller one
_EXPLORATION = 0.7


class Keypoint(NamedTuple):
    """In the image's pixels. The strengths of an image's keypoints add up to 1."""

    row: float
    column: float
    sigma: float
    strength: float


class _Move(NamedTuple):
    row: int
    column: int
    raised: int  # a bit for each channel: it goes to its high, or else to its low


def detect_keypoints(image: Tensor, max_count: int) -> list[Keypoint]:
    """The strongest SIFT keypoints of an image (C, H, W), and then the whole image, so that no pixel is left out."""
    try:
        import cv2
    except ImportError as error:
        raise InputError(
            f"The feature game needs OpenCV ({error}). On Debian or Ubuntu, run: apt-get install libgl1 libglib2.0-0"
        ) from None

    grey = image.float().mean(0).cpu().numpy()
    (height, width), scale = grey.shape, _SIFT_SIDE / min(grey.shape)
    grey = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA)
    grey = (255 * (grey - grey.min()) / (np.ptp(grey) or 1)).astype(np.uint8)
    # SIFT lists a place once for each of its orientations.
    detections = {(point.response, point.pt, point.size) for point in cv2.SIFT.create().detect(grey, None)}
    points = [
        Keypoint((y + 0.5) / scale - 0.5, (x + 0.5) / scale - 0.5, max(size / scale / 2, 1), response)
        for response, (x, y), size in sorted(detections, reverse=True)[:max_count]
    ]
    points.append(
        Keypoint((height - 1) / 2, (width - 1) / 2, max(height, width) / 4, points[-1].strength if points else 1)
    )
    total = sum(point.strength for point in points)
    return [point._replace(strength=point.strength / total) for point in points]


@dataclass
class _Node:
    """Player one's nodes have a child for each keypoint that was tried, and player two's for each move."""

    visits: int = 0
    best: float = -math.inf  # the players cooperate, so a node is worth the best game through it
    children: dict = field(default_factory=dict)


class _SearchTree:
    """The search for one input's next moves."""

    def __init__(self, features: list[Keypoint], shape: torch.Size, rng: random.Random) -> None:
        self._features, self._shape, self._rng = features, shape, rng
        self._root, self._worst = _Node(), math.inf
        self._path: list[_Node] = []

    def sample_game(self, playout: int) -> list[_Move]:
        """Select moves down the tree, expand one node, and append `playout` random moves."""
        node, moves, self._path = self._root, list[_Move](), [self._root]
        while not moves or node.visits:
            feature = max(range(len(self._features)), key=lambda f, n=node: self._score_feature(n, f))  # type: ignore[misc]
            reply = node.children.setdefault(feature, _Node())
            # Player two has too many moves to try them all, and gets a new one as the visits grow.
            if len(reply.children) <= reply.visits**0.75:
                move = self._sample_move(self._features[feature])
            else:
                move = max(reply.children, key=lambda m, n=reply: self._compute_ucb(n, n.children[m], 1))  # type: ignore[misc]
            node = reply.children.setdefault(move, _Node())
            moves.append(move)
            self._path += [reply, node]
        strengths = [point.strength for point in self._features]
        return moves + [
            self._sample_move(feature) for feature in self._rng.choices(self._features, strengths, k=playout)
        ]

    def backpropagate_reward(self, value: float) -> None:
        self._worst = min(self._worst, value)
        for node in self._path:
            node.visits, node.best = node.visits + 1, max(node.best, value)

    def _score_feature(self, node: _Node, feature: int) -> float:
        return self._compute_ucb(node, node.children.get(feature), self._features[feature].strength)

    def _compute_ucb(self, parent: _Node, child: _Node | None, prior: float) -> float:
        """Return the upper confidence bound, with rewards scaled to [0, 1]. An unvisited child has reward 1."""
        if child is None or not child.visits:
            return 1 + _EXPLORATION * prior * math.sqrt(parent.visits + 1)
        value = (child.best - self._worst) / (self._root.best - self._worst or 1)
        return value + _EXPLORATION * prior * math.sqrt(parent.visits + 1) / (1 + child.visits)

    def _sample_move(self, feature: Keypoint) -> _Move:
        channels, height, width = self._shape
        row, column = (round(self._rng.gauss(middle, feature.sigma)) for middle in (feature.row, feature.column))
        return _Move(min(max(row, 0), height - 1), min(max(column, 0), width - 1), self._rng.getrandbits(channels))


@dataclass(frozen=True)
class FeatureGame:
    """Monte Carlo tree search over moves that set a pixel near a SIFT keypoint to its lower or upper bound.

    Player one selects the keypoint, and player two the pixel. `details["keypoints"]` has each input's keypoints.

    Args:
        turns: The maximum number of turns. Each turn applies the moves of its best game.
        games: Simulated games per turn.
        playout: The number of random moves at the end of each game.
        features: The maximum number of keypoints per image.
    """

    turns: int = 60
    games: int = 30
    playout: int = 1
    features: int = 10

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "turns", "games", "features")
        check_fields(self, lambda name, value: validate_integer(name, value, minimum=0), "playout")

    def refusal(self, problem: Problem) -> str | None:
        if reason := unmet(problem, "scores", forms=("decision", "least-alpha"), distances=("l0", "l1", "l2")):
            return reason
        if problem.x.ndim != 4 or problem.x.shape[1] > 4:
            return "it needs images of shape (B, C, H, W)"
        bounds = problem.admissible.get_bounds(problem.x)
        return None if all(side.isfinite().all() for side in bounds) else "it needs a finite box"

    def run(self, adversary: Adversary) -> MethodOutput:
        features = [detect_keypoints(image, self.features) for image in adversary.x]
        rng = random.Random(int(torch.randint(1 << 62, (), generator=adversary.generator)))
        images, history = adversary.x.clone(), [list[_Move]() for _ in features]
        won, cost = adversary.solved.clone(), adversary.target.cost
        values = torch.full((len(images),), -math.inf, device=images.device)
        games = self.games if adversary.budget is None else max(min(self.games, adversary.budget // (10 * cost)), 1)
        for _ in range(self.turns):
            rows = adversary.open(games * cost)
            if not len(rows := rows[~won[rows]]):
                break
            trees = [_SearchTree(features[row], images.shape[1:], rng) for row in rows.tolist()]
            start, chosen = images[rows], dict[int, list[_Move]]()
            for _ in range(games):
                moves = [tree.sample_game(self.playout) for tree in trees]
                points = _apply_moves(adversary, start, rows, moves)
                probe = adversary.probe(points, rows)
                for tree, value in zip(trees, probe.value.tolist(), strict=True):
                    tree.backpropagate_reward(value)
                better = (probe.value > values[rows]) & ~won[rows]
                idx = rows[better]
                images[idx], values[idx], won[idx] = points[better], probe.value[better].float(), probe.met[better]
                chosen |= {int(rows[index]): moves[index] for index in better.nonzero()[:, 0].tolist()}
            for row, best in chosen.items():
                history[row] += best
        _prune_moves(adversary, history, won)
        return MethodOutput(details={"keypoints": features})


def _apply_moves(adversary: Adversary, start: Tensor, rows: Tensor, games: list[list[_Move]]) -> Tensor:
    """Apply each game's moves to `start`. In a large image a move sets a patch, as one pixel has little effect."""
    side, channels = max(min(start.shape[2:]) // 32, 1), range(start.shape[1])
    marks = np.zeros(start.shape, np.int8)
    for image_marks, moves in zip(marks, games, strict=True):
        for row, column, raised in moves:
            for channel in channels:
                image_marks[channel, row : row + side, column : column + side] = 1 if raised >> channel & 1 else -1
    signs = torch.as_tensor(marks, device=start.device)
    return start.where(signs == 0, adversary.high[rows].where(signs > 0, adversary.low[rows]))


def _prune_moves(adversary: Adversary, history: list[list[_Move]], won: Tensor) -> None:
    """Remove each move of a successful game that is not needed to meet the target."""
    for index in reversed(range(max(map(len, history)))):
        rows = adversary.open(adversary.target.cost)
        if playing := [row for row in rows[won[rows]].tolist() if index < len(history[row])]:
            rows = rows.new_tensor(playing)
            games = [history[row][:index] + history[row][index + 1 :] for row in playing]
            met = adversary.probe(_apply_moves(adversary, adversary.x[rows], rows, games), rows).met
            for row, game, still in zip(playing, games, met.tolist(), strict=True):
                history[row] = game if still else history[row]
