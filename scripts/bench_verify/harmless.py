"""Changes that leave a model's function as it is."""

from pathlib import Path
from random import Random

import torch
from torch import Tensor

from .families import Family, blocks_of, family_of
from .files import INDEX, Tensors, read_json, read_tensors, write_json, write_shard, write_variant


def _generator(rng: Random) -> torch.Generator:
    return torch.Generator().manual_seed(rng.getrandbits(31))


def _matrix(tensors: Tensors, family: Family, module: str) -> Tensor:
    """As `[out, in]`."""
    weight = tensors[f"{module}.weight"]
    return weight.T if family.is_transposed else weight


def _put(tensors: Tensors, family: Family, module: str, weight: Tensor) -> None:
    weight = weight.T if family.is_transposed else weight
    tensors[f"{module}.weight"] = weight.to(tensors[f"{module}.weight"].dtype)


def smooth(source: Path, output: Path, rng: Random) -> None:
    """By powers of two, which is exact."""
    tensors, family, generator = read_tensors(source), family_of(source), _generator(rng)

    def factors(count: int) -> Tensor:
        return 2.0 ** (0.6 * torch.randn(count, generator=generator)).round()

    for block in blocks_of(source):
        for norm, readers in family.readers.items():
            factor = factors(len(tensors[f"{block}.{norm}.weight"]))
            for name in {f"{block}.{norm}.{x}" for x in ("weight", "bias")} & tensors.keys():
                tensors[name] = (tensors[name] / factor).to(tensors[name].dtype)
            for module in (f"{block}.{x}" for x in readers):
                _put(tensors, family, module, _matrix(tensors, family, module) * factor)
        if len(family.widening) > 1:  # only a gated MLP lets a factor through
            up, down = f"{block}.{family.widening[1]}", f"{block}.{family.down}"
            factor = factors(len(_matrix(tensors, family, up)))
            _put(tensors, family, up, _matrix(tensors, family, up) / factor[:, None])
            _put(tensors, family, down, _matrix(tensors, family, down) * factor)
            if (bias := tensors.get(f"{up}.bias")) is not None:
                tensors[f"{up}.bias"] = (bias / factor).to(bias.dtype)
    write_variant(source, output, tensors)


def _with_channels(
    source: Path, extra: int, generator: torch.Generator | None
) -> tuple[Tensors, int]:
    """Each MLP with `extra` channels of zeros; shuffled, given a generator. Also its width."""
    tensors, family = read_tensors(source), family_of(source)
    pad = torch.nn.functional.pad
    for block in blocks_of(source):
        down = pad(_matrix(tensors, family, f"{block}.{family.down}"), (0, extra))
        width = down.shape[1]
        order = torch.randperm(width, generator=generator) if generator else torch.arange(width)
        _put(tensors, family, f"{block}.{family.down}", down[:, order])
        for module in (f"{block}.{x}" for x in family.widening):
            rows = pad(_matrix(tensors, family, module), (0, 0, 0, extra))
            _put(tensors, family, module, rows[order])
            if (bias := tensors.get(f"{module}.bias")) is not None:
                tensors[f"{module}.bias"] = pad(bias, (0, extra))[order]
    return tensors, width


def permute(source: Path, output: Path, rng: Random) -> None:
    write_variant(source, output, _with_channels(source, 0, _generator(rng))[0])


def widen(source: Path, output: Path, rng: Random) -> None:
    tensors, width = _with_channels(source, 128 * rng.randint(1, 2), None)
    write_variant(source, output, tensors, **{family_of(source).width_key: width})


def reshard(folder: Path, rng: Random) -> None:
    """The cuts may part a module's tensors."""
    tensors, count = read_tensors(folder), rng.randint(2, 5)
    names = sorted(tensors)
    cuts = [0, *sorted(rng.sample(range(1, len(names)), count - 1)), len(names)]
    for old in folder.glob("*.safetensors"):
        old.unlink()
    shard_of: dict[str, str] = {}
    for number in range(count):
        shard = f"model-{number + 1:05}-of-{count:05}.safetensors"
        own = names[cuts[number] : cuts[number + 1]]
        write_shard(folder / shard, {name: tensors[name] for name in own})
        shard_of |= dict.fromkeys(own, shard)
    size = sum(x.nbytes for x in tensors.values())
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": shard_of})


def tidy(folder: Path, rng: Random) -> None:
    """As a person may before an upload."""
    config = read_json(folder / "config.json") | {"_name_or_path": "my-model"}
    write_json(folder / "config.json", dict(rng.sample(sorted(config.items()), len(config))))
    for path in (*folder.glob("*.md"), *folder.glob("*.yaml")):
        path.unlink()


OF_SOURCE = {"smoothed": smooth, "permuted": permute, "padded": widen}
OF_FILES = {"resharded": reshard, "tidied": tidy}
