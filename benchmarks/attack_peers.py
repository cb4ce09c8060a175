"""The cases of benchmarks/attacks.py, and each peer's settings in them. An attack is `(model, x, labels) -> x*`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import foolbox
import torch
import torchattacks
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier

from falsifier.robustness import Ball, ElasticNet


@dataclass(frozen=True)
class AttackBenchmark:
    method: str
    distance: Ball | ElasticNet
    peers: Callable
    inputs: int = 100
    targeted: bool = False
    robust_radius: float | None = None  # for the adversarially trained model, which few attacks break at the other

    def adapt_to_model(self, kind: str) -> "AttackBenchmark":
        if kind == "ordinary" or self.robust_radius is None:
            return self
        return replace(self, distance=replace(self.distance, radius=self.robust_radius))


def wrap_foolbox(attack, radius=None):
    def run_attack(model, x, labels):
        wrapped, options = (
            foolbox.PyTorchModel(model, (0, 1), device="cpu"),
            {} if radius is None else {"epsilon": radius},
        )
        return attack.run(wrapped, x, foolbox.criteria.Misclassification(labels), **options)

    return run_attack


def wrap_torchattacks(kind, targeted=False, **settings):
    def run_attack(model, x, labels):
        attack = kind(model, **settings)
        if targeted:
            attack.set_mode_targeted_by_label(quiet=True)
        with torch.enable_grad():
            return attack(x, labels)

    return run_attack


def wrap_art(kind, **settings):
    def run_attack(model, x, labels):
        loss = torch.nn.CrossEntropyLoss()
        wrapped = PyTorchClassifier(model, loss, (1, 28, 28), 10, clip_values=(0, 1), device_type="cpu")
        return torch.as_tensor(kind(wrapped, batch_size=len(x), **settings).generate(x.numpy(), labels.numpy()))

    return run_attack


def make_fgsm_peers(ball):
    return {
        "foolbox": wrap_foolbox(foolbox.attacks.FGSM(), ball.radius),
        "torchattacks": wrap_torchattacks(torchattacks.FGSM, eps=ball.radius),
        "ART": wrap_art(evasion.FastGradientMethod, eps=ball.radius),
    }


def make_pgd_peers(ball):
    linf, radius, peers = ball.norm == "linf", ball.radius, {}
    for steps, fraction in (5, 0.5), (10, 0.25), (10, 0.5), (20, 0.25), (40, 0.1), (40, 0.25), (100, 0.1):
        size, name = fraction * radius, f"{steps} steps of {fraction}"
        kind = torchattacks.PGD if linf else torchattacks.PGDL2
        peers[f"torchattacks, {name}"] = wrap_torchattacks(
            kind, eps=radius, alpha=size, steps=steps, random_start=False
        )
        kind = foolbox.attacks.LinfPGD if linf else foolbox.attacks.L2PGD
        peers[f"foolbox, {name}"] = wrap_foolbox(kind(abs_stepsize=size, steps=steps), radius)
        if fraction == 0.25:
            settings = {"norm": "inf" if linf else 2, "eps": radius, "eps_step": size, "max_iter": steps}
            peers[f"ART, {name}"] = wrap_art(evasion.ProjectedGradientDescent, verbose=False, **settings)
    return peers


def make_least_norm_peers(ball):
    kind = {"l1": "L1FMNAttack", "l2": "L2FMNAttack", "linf": "LInfFMNAttack"}[ball.norm]
    sizes = {"l1": (0.5, 1), "l2": (0.1, 0.3), "linf": (10, 30)}[ball.norm]
    peers = {
        f"foolbox FMN, {steps} steps of {size}": wrap_foolbox(
            getattr(foolbox.attacks, kind)(steps=steps, max_stepsize=size, gamma=gamma)
        )
        for (steps, gamma), size in product(((30, 0.3), (100, 0.1)), sizes)
    }
    if ball.norm == "l2":
        for steps, gamma in (10, 0.2), (20, 0.1), (30, 0.05), (30, 0.1), (50, 0.05), (100, 0.05), (300, 0.05):
            peers[f"foolbox DDN, {steps} steps of {gamma}"] = wrap_foolbox(
                foolbox.attacks.DDNAttack(steps=steps, gamma=gamma)
            )
    for steps in () if ball.norm == "l1" else (10, 30):  # its FAB raises in L1
        norm = ball.norm.capitalize()
        peers[f"torchattacks FAB, {steps} steps"] = wrap_torchattacks(torchattacks.FAB, norm=norm, eps=1e3, steps=steps)
    return peers


def make_deepfool_peers(ball):
    kind = foolbox.attacks.L2DeepFoolAttack if ball.norm == "l2" else foolbox.attacks.LinfDeepFoolAttack
    peers = {f"foolbox, {count} classes": wrap_foolbox(kind(candidates=count)) for count in (2, 3, 10)}
    if ball.norm == "l2":
        peers["torchattacks"] = wrap_torchattacks(torchattacks.DeepFool)
        peers["ART"] = wrap_art(evasion.DeepFool, max_iter=20, epsilon=0.02, verbose=False)
    return peers


def make_carlini_wagner_peers(_):
    peers = {}
    for rounds, steps, rate in (3, 100, 0.3), (5, 200, 0.1), (6, 500, 0.1):
        attack = foolbox.attacks.L2CarliniWagnerAttack(rounds, steps, rate, initial_const=1, abort_early=False)
        peers[f"foolbox, {rounds} x {steps} steps of {rate}"] = wrap_foolbox(attack)
    for weight in 1, 10:
        # Its tanh variable is infinite at a pixel of exactly 0 or 1, which could then never move.
        attack = wrap_torchattacks(torchattacks.CW, c=weight, steps=500, lr=0.1)
        peers[f"torchattacks, c = {weight}"] = lambda model, x, y, run=attack: run(model, x.clamp(1e-3, 1 - 1e-3), y)
    settings = {"binary_search_steps": 3, "max_iter": 20, "learning_rate": 0.1, "initial_const": 1.0}
    return peers | {"ART": wrap_art(evasion.CarliniL2Method, verbose=False, **settings)}


def make_ead_peers(net):
    # The peers shrink by their beta at each step, whatever its size, so the weight that they minimise is beta / rate.
    peers = {}
    for rounds, steps, rate, beta in (4, 100, 0.03, 0.03), (4, 100, 0.01, 0.01), (6, 300, 0.01, 0.01):
        shrink = beta * net.l1_weight
        attack = foolbox.attacks.EADAttack(
            rounds, steps, rate, initial_const=1, regularization=shrink, abort_early=False
        )
        peers[f"foolbox, {rounds} x {steps} steps of {rate}"] = wrap_foolbox(attack)
    shared = {"binary_search_steps": 4, "initial_const": 1.0, "beta": 0.01 * net.l1_weight}
    # Its first step overwrites its copy of the inputs, so that its results stray from the box.
    unclipped = wrap_torchattacks(torchattacks.EADEN, max_iterations=100, abort_early=False, **shared)
    peers["torchattacks"] = lambda *arguments: unclipped(*arguments).clamp(0, 1)
    return peers | {"ART": wrap_art(evasion.ElasticNet, max_iter=30, verbose=False, **shared)}


def make_jsma_peers(_):
    return {
        "torchattacks": wrap_torchattacks(torchattacks.JSMA, targeted=True, theta=1.0, gamma=0.3),
        "ART": wrap_art(evasion.SaliencyMapMethod, theta=1.0, gamma=0.3, verbose=False),
    }


BENCHMARKS = {
    "fgsm": AttackBenchmark("fgsm", Ball("linf", 0.1), make_fgsm_peers, 200, robust_radius=0.25),
    "pgd-linf": AttackBenchmark("pgd", Ball("linf", 0.1), make_pgd_peers, 200, robust_radius=0.25),
    "pgd-l2": AttackBenchmark("pgd", Ball("l2", 1.5), make_pgd_peers, 200, robust_radius=2.0),
    "least-l2": AttackBenchmark("least-norm", Ball("l2"), make_least_norm_peers),
    "least-linf": AttackBenchmark("least-norm", Ball("linf"), make_least_norm_peers),
    "least-l1": AttackBenchmark("least-norm", Ball("l1"), make_least_norm_peers),
    "deepfool": AttackBenchmark("deepfool", Ball("l2"), make_deepfool_peers, 50),
    "deepfool-inf": AttackBenchmark("deepfool", Ball("linf"), make_deepfool_peers, 50),
    "cw": AttackBenchmark("carlini-wagner", Ball("l2"), make_carlini_wagner_peers, 20),
    "ead": AttackBenchmark("ead", ElasticNet(0.1), make_ead_peers, 20),
    "jsma": AttackBenchmark("jsma", Ball("l0"), make_jsma_peers, 18, targeted=True),
}
