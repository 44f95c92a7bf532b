"""What every stage of compression starts from."""

import dataclasses

import numpy as np

from harness.data import windows
from harness.evaluate.judge import Judge
from harness.models.architecture import Architecture
from harness.models.checkpoint import Checkpoint
from harness.models.spread import Workers, spread
from harness.plan.cost import draft_windows
from harness.workspace import store


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """The evaluation text is not here, so nothing that takes a job can see it."""

    workspace: store.Workspace
    checkpoint: Checkpoint
    model: store.Key  # Stands for the checkpoint's contents.
    calibration: np.ndarray  # [windows, t] tokens
    search: np.ndarray
    seed: int
    workers: Workers = spread  # They round the matrices. No result depends on them.

    @property
    def arch(self) -> Architecture:
        return self.checkpoint.arch

    @property
    def judge(self) -> Judge:
        return Judge(self.workspace, self.checkpoint, self.model)

    def brief(self) -> "Job":
        """With only as much calibration text as comparing designs needs."""
        return dataclasses.replace(
            self, calibration=self.calibration[windows.spaced(len(self.calibration), draft_windows(self.arch))]
        )

    def key(self, stage: str, version: int, *inputs: object) -> store.Key:
        """A key that also depends on the model, the calibration text and the seed."""
        return store.key(stage, version, self.model, self.calibration, self.seed, *inputs)
