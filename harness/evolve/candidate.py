"""One step of a search, as it is recorded."""

import dataclasses

import pydantic

from harness.compress.recipe import Recipe


class ProposalError(Exception):
    """A proposer had nothing usable. It costs that proposal, never the run."""

    def __init__(self, reason: str, transcript: dict[str, str] | None = None) -> None:
        super().__init__(reason)
        self.transcript = transcript


class UnreachableError(ProposalError):
    """The LLM was never heard, for a reason that the user can mend."""


@dataclasses.dataclass(frozen=True)
class Proposal:
    recipe: Recipe
    parents: tuple[int, ...]
    reason: str
    transcript: dict[str, str] | None = None


class Metrics(pydantic.BaseModel):
    """What the proxy predicts for a recipe within the budget."""

    predicted_kl: float
    class_kl: dict[str, float]
    class_bits: dict[str, float]  # The mean width of the codes.
    stored_bytes: int
    bytes_per_token: int
    step_bytes: int | None = None  # See `Design`.
    size: float | None = None  # With the tables. Under a floor on quality, what meeting it exactly would take.
    allocation_gap: float


class Candidate(pydantic.BaseModel):
    """Has `metrics` or a `failure`. Number 0 is the recipe that the search starts from."""

    number: int
    proposer: str
    parents: tuple[int, ...] = ()
    reason: str = ""
    recipe: Recipe | None = None
    changes: tuple[str, ...] = ()  # From its first parent.
    metrics: Metrics | None = None
    failure: str | None = None
    unreachable: bool | None = None  # Whether the failure was an `UnreachableError`.
    search_kl: float | None = None  # Measured on the search text, for finalists.
    transcript: dict[str, str] | None = None


@dataclasses.dataclass(frozen=True)
class Member:
    """A candidate that was scored."""

    number: int
    recipe: Recipe
    metrics: Metrics

    def share(self, classes: tuple[str, ...]) -> float:
        """The part of the predicted KL that some classes of tensor cause."""
        return sum(self.metrics.class_kl[name] for name in classes) / max(self.metrics.predicted_kl, 1e-30)
