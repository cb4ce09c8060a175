"""Transfer attack on several surrogates at once, whose examples transfer more often (Liu et al., 2016)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.attacks import surrogates
from falsifier.robustness.attacks.substitute import Substitute
from falsifier.robustness.checker import bind_target
from falsifier.robustness.method import check_fields
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.models import list_models, use_eval_mode
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Attacks several surrogate models jointly, and transfers the examples to the model.

    Args:
        models: Differentiable surrogates with the model's classes. If any are given, the attack makes no query.
        count: The number of surrogates of different architectures to train if `models` is empty.
        substitute: Collects their training data and sets the training options.
    """

    models: Sequence[Callable[[Tensor], Tensor]] = ()
    count: int = 3
    substitute: Substitute = field(default_factory=Substitute)

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "count")
        object.__setattr__(self, "models", list_models(self.models))

    def refusal(self, problem: Problem) -> str | None:
        if any(model is attacked for model in self.models for attacked in list_models(problem.model)):
            return "one of its models is the model under attack"
        return surrogates.check_transferable(problem)

    def run(self, adversary: Adversary) -> None:
        if not self.models:
            data = self.substitute.collect_data(adversary)
            return surrogates.transfer_examples(
                adversary, [self.substitute.fit_surrogate(adversary, *data, n) for n in range(self.count)]
            )
        adapted = []
        with use_eval_mode(self.models):
            for number, model in enumerate(self.models):
                try:
                    problem = Problem(model, adversary.x, adversary.admissible, target=adversary.target)
                    adapted.append(bind_target(problem)[0].model)
                except InputError as error:
                    raise InputError(f"Model {number} of the ensemble does not fit the problem: {error}") from error
            surrogates.transfer_examples(adversary, [surrogates.Surrogate(model) for model in adapted])
