"""A larger model teaches the verifier, and the verifier teaches its own early exit."""

import random
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional
from tqdm import tqdm

from benchmarks.datasets import Pair
from semcache_core.matching.models.files import ModelFiles
from training.tuning import Model, batches, label_losses, tuned

TEACHER = ModelFiles(
    "cross-encoder/nli-deberta-v3-base", "6c749ce3425cd33b46d187e45b92bbf96ee12ec7"
)
TOKENS = 128
_TEACHER_RATE, _TEACHER_BATCH = 7e-4, 24
_TEACHER_WEIGHT, _EXIT_WEIGHT = 0.15, 0.08
_EXIT_SHAPES = {"exit.token": (128, 384), "exit.pair": (64, 3 * 128), "exit.odds": (1, 64)}
Odds = dict[frozenset[str], float]  # the teacher's, for a pair in either order


def trained_teacher(pairs: list[Pair], rng: random.Random) -> Model:
    teacher = Model({}, TOKENS, TEACHER, frozen=4)
    tuned(teacher, batches(pairs, _TEACHER_BATCH, rng), _TEACHER_RATE)
    return teacher


@torch.no_grad()  # type: ignore[untyped-decorator]
def odds_of(teacher: Model, pairs: list[Pair], rng: random.Random) -> Odds:
    return {
        frozenset(pair[:2]): odds
        for batch in tqdm(batches(pairs, _TEACHER_BATCH, rng), mininterval=10)
        for pair, odds in zip(batch, teacher(batch).tolist(), strict=True)
    }


class Student(Model):
    """The verifier, with the early exit's weights among its updates."""

    def __init__(self, start: Mapping[str, Any], taught: Odds, unlabelled: list[Pair]) -> None:
        super().__init__(start, TOKENS)
        self._taught, self._unlabelled = taught, {frozenset(pair[:2]) for pair in unlabelled}
        for name, (rows, columns) in _EXIT_SHAPES.items():
            for part, fresh in torch.nn.Linear(columns, rows).named_parameters(name):
                self.updates[part] = torch.tensor(start.get(part, fresh.tolist())).float()
                self.updates[part].requires_grad_()

    def losses(self, batch: list[Pair]) -> Any:
        """It compares log odds, since the bar lies where all probabilities are near 1."""
        keys = [frozenset(pair[:2]) for pair in batch]
        partway = self.partway(batch)
        odds = self.finished(*partway)
        own = odds.detach()
        taught = [self._taught.get(k, mine) for k, mine in zip(keys, own.tolist(), strict=True)]
        labelled = torch.tensor([key not in self._unlabelled for key in keys])
        return (
            labelled * label_losses(odds, batch)
            + _TEACHER_WEIGHT * _apart(odds, torch.tensor(taught))
            + _EXIT_WEIGHT * _apart(self.early(*partway), own)
        )

    def early(self, states: Any, padding: Any) -> Any:
        def dense(name: str, x: Any) -> Any:
            return functional.linear(x, *(self.updates[f"{name}.{p}"] for p in ("weight", "bias")))

        x, real = functional.gelu(dense("exit.token", states.float())), ~padding[..., None]
        views = x[:, 0], (x * real).sum(1) / real.sum(1), x.masked_fill(~real, -1).amax(1)
        return dense("exit.odds", functional.gelu(dense("exit.pair", torch.cat(views, 1))))[:, 0]


def _apart(odds: Any, target: Any) -> Any:
    return functional.smooth_l1_loss(odds, target, reduction="none")
