"""A fast wrong answer is no result."""

from math import sqrt

import torch
from torch import Tensor

from pyzsl._bench import eager
from pyzsl._bench.apart import WrongAnswer
from pyzsl._bench.contenders import Answer, Field
from pyzsl._bench.inputs import Operands

# Both the rounding error of a distance and its spread over classes grow as sqrt(D). These are in
# that unit, in which the spread is about 0.1.
_DISTANCE_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.03}
# As a share of the gradient's norm.
_GRADIENT_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}


class Checker:
    """Holds the first and last samples to float64, and gradients to the first contender's."""

    def __init__(self, field: Field) -> None:
        self.field, self.samples = field, torch.tensor([0, field.case.shape.samples - 1])
        self.gradients: tuple[str, Answer] | None = None
        if field.case.op == "topk":
            self.exact, self.tolerance = field.logits[self.samples].double(), 0.0
            return
        operands = field.operands
        step = max(64, (1 << 20) // sum(operands.weight.shape))
        operands = operands._replace(weight=operands.weight.double())
        tiles = (
            operands.part(self.samples, slice(start, start + step)).to(torch.float64)
            for start in range(0, field.case.shape.classes, step)
        )
        self.exact = torch.cat([eager.distance(*tile) for tile in tiles], dim=1)
        self.tolerance = _DISTANCE_TOLERANCE[field.case.dtype] * sqrt(field.case.shape.features)
        if field.case.op != "distance":
            self.tolerance *= operands.scale
        if field.case.op == "gate":
            self.exact *= -operands.scale

    def __call__(self, name: str, answer: Answer) -> None:
        field = self.field
        if name == "mm":
            return
        if field.case.op == "distance":
            self._compare(name, "distances", answer[0][self.samples], self.exact)
        elif field.case.op == "loss":
            exact = eager.losses(self.exact, field.target[self.samples], field.operands.scale)
            self._compare(name, "losses", answer[0][self.samples], exact)
            self._compare_gradients(name, answer[1:])
        else:
            exact_lists = eager.masked_topk(self.exact, field.seen)
            for side in (0, 2):
                best = exact_lists[side]
                logits, classes = (t[self.samples, : best.shape[1]] for t in answer[side:][:2])
                self._compare(name, "logits", logits, best)
                # By their logits, since near ties may come in either order.
                chosen = self.exact.gather(1, classes.clamp(min=0)).where(best.isfinite(), best)
                self._compare(name, "classes", chosen, best)

    def _compare(self, name: str, what: str, got: Tensor, exact: Tensor) -> None:
        if not torch.allclose(got.double(), exact, rtol=0, atol=self.tolerance):
            error = (got - exact).where(got != exact, 0).abs().max()
            raise WrongAnswer(
                f"{self.field.case.name}: the {what} of {name} are up to {error:.3g} from "
                f"float64's, and {self.tolerance:.3g} is allowed"
            )

    def _compare_gradients(self, name: str, gradients: Answer) -> None:
        self.gradients = self.gradients or (name, gradients)
        other, expected = self.gradients
        tolerance = _GRADIENT_TOLERANCE[self.field.case.dtype]
        for operand, got, wanted in zip(Operands._fields, gradients, expected, strict=True):
            error, size = (got.float() - wanted).norm(), wanted.float().norm()
            # The floor is for gradients that cancel to nothing, as with a single class.
            if not error <= tolerance * (size + 0.1):
                raise WrongAnswer(
                    f"{self.field.case.name}: {name} and {other} differ by {error:.3g} in the "
                    f"gradient of {operand}, whose norm is {size:.3g}"
                )
