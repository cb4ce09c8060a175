"""ZOO beside ART's, and the genetic search beside foolbox's, on an ordinary and an adversarially trained MNIST CNN.

    make .peers/attacks/installed && .peers/attacks/bin/python benchmarks/black_box.py

The rules and the options are those of benchmarks/attacks.py. foolbox's genetic attack takes only a chosen label.
"""

import attacks
import foolbox
import numpy as np
import torch
from art.attacks.evasion import ZooAttack
from art.estimators.classification import PyTorchClassifier
from attack_peers import AttackBenchmark

from falsifier.robustness import Ball


class BatchedClassifier(PyTorchClassifier):
    """ART's ZOO mixes up the inputs of a batch, and with a batch of one it would query one point at a time."""

    def predict(self, x, batch_size=None, **others):
        return super().predict(x, 256, **others)


def make_zoo_peers(_):
    def make_attack(rounds, steps, rate, weight):
        def run_attack(model, x, labels):
            np.random.seed(0)  # noqa: NPY002
            wrapped = BatchedClassifier(
                model, torch.nn.CrossEntropyLoss(), (1, 28, 28), 10, clip_values=(0, 1), device_type="cpu"
            )
            settings = {
                "binary_search_steps": rounds,
                "max_iter": steps,
                "learning_rate": rate,
                "initial_const": weight,
            }
            attack = ZooAttack(wrapped, use_resize=False, abort_early=False, verbose=False, **settings)
            return torch.as_tensor(attack.generate(x.numpy(), labels.numpy()))

        return run_attack

    configurations = (1, 20, 0.1, 10.0), (1, 50, 0.01, 10.0), (1, 100, 0.001, 10.0), (2, 50, 0.03, 1.0)
    return {"ART, {} x {} steps of {}, c = {}".format(*settings): make_attack(*settings) for settings in configurations}


def make_genetic_peers(ball):
    def make_attack(**settings):
        def run_attack(model, x, labels):
            np.random.seed(0)  # noqa: NPY002
            wrapped, goal = foolbox.PyTorchModel(model, (0, 1), device="cpu"), foolbox.TargetedMisclassification(labels)
            return foolbox.attacks.GenAttack(**settings).run(wrapped, x, goal, epsilon=ball.radius)

        return run_attack

    high_mutation = {"mutation_range": 2.0, "mutation_probability": 0.05, "sampling_temperature": 0.1}
    return {
        "foolbox, 1,000 steps": make_attack(),
        "foolbox, 300 bold steps": make_attack(steps=300, **high_mutation),
        "foolbox, 1,000 bold steps": make_attack(population=6, **high_mutation),
        "foolbox, 300 bold steps at 14x14": make_attack(steps=300, reduced_dims=(14, 14), **high_mutation),
    }


BENCHMARKS = {
    "zoo": AttackBenchmark("zoo", Ball("l2"), make_zoo_peers, 10),
    "genetic": AttackBenchmark("genetic", Ball("linf", 0.2), make_genetic_peers, 12, targeted=True, robust_radius=0.35),
}

if __name__ == "__main__":
    attacks.main(BENCHMARKS, __doc__)
