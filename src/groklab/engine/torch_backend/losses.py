"""The losses of jax_backend/losses.py, per target, from outputs [targets, classes]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[[Tensor, Tensor], Tensor]


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    right = labels[:, None]
    return (logits - logits.gather(1, right)).scatter(1, right, -torch.inf)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.softplus(margins(logits, labels).logsumexp(1))


def _cross_entropy_slope(logits: Tensor, labels: Tensor) -> Tensor:
    """The right class's is minus the others' sum, which stays accurate as softmax − 1 does not."""
    right = labels[:, None]
    slope = logits.softmax(1).scatter_(1, right, 0)
    return slope.scatter_(1, right, slope.sum(1, keepdim=True).neg_())


def stablemax(logits: Tensor, labels: Tensor) -> Tensor:
    sign = torch.where(logits >= 0, 1, -1)
    return cross_entropy(sign * torch.log1p(sign * logits), labels)


def mse(outputs: Tensor, targets: Tensor) -> Tensor:
    if not targets.is_floating_point():
        targets = functional.one_hot(targets, outputs.shape[1])
    return (outputs - targets).square().mean(1)


@dataclass(frozen=True)
class Loss:
    value: Function
    slope: Function | None = None  # the gradient of the sum, where autograd's is not used

    def backward(self, outputs: Tensor, targets: Tensor, count: int) -> None:
        """Adds the gradient of the losses' sum over `count`."""
        if self.slope:
            outputs.backward(self.slope(outputs.detach(), targets).div_(count))
        else:
            (self.value(outputs, targets).sum() / count).backward()


LOSSES = {
    "cross_entropy": Loss(cross_entropy, _cross_entropy_slope),
    "textbook_cross_entropy": Loss(lambda x, y: functional.cross_entropy(x, y, reduction="none")),
    "stablemax": Loss(stablemax),
    "mse": Loss(mse),
    "hinge": Loss(lambda logits, labels: (1 + margins(logits, labels)).relu().sum(1)),
}
