"""Makes the job that a worker is given for a study."""

from dataclasses import dataclass
from typing import Literal

from raydebias.config.plan import RunSpec, StudySpec
from raydebias.config.ranges import Tree
from raydebias.config.sections import TrainSpec
from raydebias.store.folder import Folder
from raydebias.store.manifest import Manifest
from raydebias.trials.inputs import Examined
from raydebias.trials.job import Job


@dataclass(frozen=True)
class JobMaker:
    manifest: Manifest
    inputs: dict[str, Examined]
    out: Folder

    def make(
        self,
        kind: Literal["proxy", "trial", "final"],
        name: str,
        spec: StudySpec,
        config: Tree,
        seed: int,
        keep_above: float | None = None,
    ) -> Job:
        entry = self.manifest.studies[spec.name]
        inputs = self.inputs[spec.name]
        run = RunSpec(
            model=entry.model,
            proxy=entry.proxy_spec,
            train=TrainSpec(**config["train"]),
            method=spec.method,
            params={key: value for key, value in config.items() if key != "train"},
            objective=self.manifest.objective,
            seed=seed,
        )
        return Job(
            kind=kind,
            name=name,
            spec=run,
            dataset=inputs.dataset,
            test=inputs.test if kind == "final" else None,
            proxy=entry.proxy,
            out=self.out,
            keep_above=keep_above,
            examination=entry.examination,
            cues=tuple(inputs.cues) if kind == "proxy" else (),
        )
