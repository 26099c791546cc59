"""The backward pass's results on disk: a few files for each block, and where to resume."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from qconvert.checkpoint.json_files import write_at_once
from qconvert.findings import Finding, finding_from
from qconvert.methods.refine.fold_sites import FoldSite
from qconvert.methods.refine.folds import Fold
from qconvert.models.layout import Layout
from qconvert.runtime.gradients import BackwardProgress

_RESUME_POINT = "bookmark"
_LINEARS = ("readers", "moved")  # the fields of a site that are saved by name
_OPTIONAL = ("order", "angles")  # tensors of a fold


@dataclass
class ResumePoint(BackwardProgress):
    """A block's files count only once it is here. `verdicts` are those of `FoldCheck`."""

    is_finished: bool = False


@dataclass(frozen=True)
class SavedState:
    folder: Path

    def resume_point(self) -> ResumePoint:
        tensors, facts = self._load(_RESUME_POINT)
        return ResumePoint(gradients={int(job): x for job, x in tensors.items()}, **facts)

    def save_resume_point(self, at: ResumePoint) -> None:
        gradients = {} if at.is_finished else at.gradients
        facts = {key: x for key, x in vars(at).items() if key != "gradients"}
        self._save(_RESUME_POINT, {str(job): x for job, x in gradients.items()}, facts)

    def summary(self, block: str) -> dict[str, Tensor]:
        return self._load(block)[0]

    def save_summary(self, block: str, tensors: Mapping[str, Tensor]) -> None:
        self._save(block, tensors, {})

    def folds(self, block: str, layout: Layout) -> tuple[list[Fold], list[Finding]]:
        tensors, facts = self._load(f"{block}.folds")
        folds = []
        for at, site in enumerate(facts.get("sites", [])):
            site |= {key: tuple(layout.linears[x] for x in site[key]) for key in _LINEARS}
            grid = site.pop("grid", 1.0)
            order, angles = (tensors.get(f"{at}.{key}") for key in _OPTIONAL)
            folds.append(Fold(FoldSite(**site), tensors[f"{at}"], order, angles, grid))
        return folds, list(map(finding_from, facts.get("findings", [])))

    def save_folds(self, block: str, folds: Sequence[Fold], findings: Sequence[Finding]) -> None:
        tensors = {f"{at}": fold.factors for at, fold in enumerate(folds)}
        optional = ((f"{at}.{k}", getattr(x, k)) for at, x in enumerate(folds) for k in _OPTIONAL)
        tensors |= {name: x for name, x in optional if x is not None}
        sites = [
            vars(fold.site)
            | {"grid": fold.grid}
            | {key: [x.name for x in getattr(fold.site, key)] for key in _LINEARS}
            for fold in folds
        ]
        facts = {"sites": sites, "findings": list(map(asdict, findings))}
        self._save(f"{block}.folds", tensors, facts)

    def _save(self, name: str, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
        own = {key: x.detach().cpu().contiguous().clone() for key, x in tensors.items()}
        self.folder.mkdir(exist_ok=True)
        write_at_once(self.folder / f"{name}.safetensors", save(own, {"facts": json.dumps(facts)}))

    def _load(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            return {}, {}
        with safe_open(path, "pt") as file:
            # Copied, since the rounding of a product can depend on its operands' alignment.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            return tensors, json.loads(file.metadata()["facts"])
