"""A stage says what it needs and does its work. A run executes a list of them."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import reduce
from typing import Any, Generic, NamedTuple, TypeVar, cast

from tileknn.jobs.outputs.claims import Claims
from tileknn.jobs.summary import PlanSummary
from tileknn.pipeline.engine.engine import Engine
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.manifest import Origin, digest_of
from tileknn.storage.workspace.folder import Folder

_STAGE_FOLDER = re.compile(r"[a-z-]+-[0-9a-f]{16}")
T = TypeVar("T")


class Needs(NamedTuple):
    """What a stage is expected to take, beyond the least memory of a task. Only a dry run works it out."""

    tasks: int = 1
    lasting_disk: int = 0  # The bytes that it leaves on disk until the job ends.
    passing_disk: int = 0  # The bytes that it takes besides while it runs.
    read_bytes: int = 0
    memory: int = 0  # The peak of a process, if its tasks use more than the least.
    figures: PlanSummary | None = None  # What it adds to the plan's summary.

    def plus(self, *others: "Needs") -> "Needs":
        """The needs of a stage that does all this work. Later figures go before earlier ones."""
        tasks, lasting, passing, read, memory, figures = zip(self, *others, strict=True)
        merged = reduce(operator.or_, filter(None, figures), PlanSummary())
        return Needs(sum(tasks), sum(lasting), sum(passing), sum(read), max(memory), merged)


@dataclass(frozen=True)
class Stage(Generic[T]):
    """One step of a job. It works in a folder of its own, and later stages can use its outcome."""

    name: str
    does: str  # For a person who reads the plan.
    run: Callable[["Run", Folder], T]
    needs: Callable[[], Needs] = Needs
    _: KW_ONLY
    # All that it reads besides the job's options, its inputs and the stages before it, as JSON.
    reads: Any = None
    task_bytes: int = 1  # The least memory with which a task works.
    held_bytes: int = 0  # What it holds beside its tasks.
    writer_bytes: int = 0  # What this process needs to write a table.
    memory_advice: str = ""  # For the refusal of a ceiling, if this stage needs the most.
    route: str | None = None  # If it searches.
    is_staging: bool = False  # Whether it shows the inputs' true shapes, with which the rest is planned.


@dataclass
class Run:
    """One attempt at a job: its engine, what it may write, and what its stages have made so far."""

    engine: Engine
    folder: Folder
    origin: Origin
    claims: Claims
    datasets: dict[str, Dataset] = field(default_factory=dict)  # The inputs, once they are staged.
    outcomes: dict[str, Any] = field(default_factory=dict)  # By stage, in the order in which they ran.
    folders: dict[str, Folder] = field(default_factory=dict)

    def __getitem__(self, stage: Stage[T]) -> T:
        return cast(T, self.outcomes[stage.name])

    def execute(self, stages: Sequence[Stage[Any]], *, only_staging: bool) -> None:
        """Run those of the stages that have not run. Each resumes from what is in its folder."""
        names = folder_names(self.origin.run, stages)
        if not only_staging:  # What an earlier run made from anything else would only fill the disk.
            for name in filter(_STAGE_FOLDER.fullmatch, set(self.folder.names()) - set(names)):
                self.folder.remove(name)
        for stage, name in zip(stages, names, strict=True):
            if stage.name not in self.outcomes and (stage.is_staging or not only_staging):
                self.folders[stage.name] = self.folder / name
                self.outcomes[stage.name] = stage.run(self, self.folders[stage.name])


def folder_names(run: str, stages: Sequence[Stage[Any]]) -> list[str]:
    """Name each stage's work by a digest of all that it reads, so that no other work is ever taken for it.
    `run` is the digest of the job's options and inputs."""
    digest, names = run, []
    for stage in stages:
        digest = digest_of([digest, stage.name, stage.reads])
        names.append(f"{stage.name.replace(' ', '-')}-{digest[:16]}")
    return names
