"""Ways to damage a checkpoint. Tensors are named by patterns, in which * is a wildcard."""

from collections.abc import Callable
from fnmatch import filter as matching
from typing import Any

import torch

from .codes import E4M3, Change
from .damaged import Copy, Damage
from .files import INDEX, read_json, read_tensors, write_json, write_shard

CONFIG = "config.json"
SCHEME = "quantization_config.config_groups.group_0"


def names(copy: Copy, pattern: str) -> list[str]:
    if found := matching(copy.tensors, pattern):
        return found
    raise KeyError(pattern)


def together(*damages: Damage) -> Damage:
    def damage(copy: Copy) -> None:
        for each in damages:
            each(copy)

    return damage


def change(pattern: str, how: Change) -> Damage:
    return lambda copy: copy.tensors.update({x: how(copy.tensors[x]) for x in names(copy, pattern)})


def drop(pattern: str) -> Damage:
    def damage(copy: Copy) -> None:
        for name in names(copy, pattern):
            del copy.tensors[name]

    return damage


def rename(old: str, new: str) -> Damage:
    def damage(copy: Copy) -> None:
        for name in names(copy, f"*{old}*"):
            copy.tensors[name.replace(old, new, 1)] = copy.tensors.pop(name)

    return damage


def overwrite(module: str, other: str) -> Damage:
    return lambda copy: copy.tensors.update(
        {x: copy.tensors[x.replace(module, other)] for x in names(copy, f"{module}.*")}
    )


def swap(one: str, other: str) -> Damage:
    def damage(copy: Copy) -> None:
        for name in names(copy, f"{one}*"):
            partner = name.replace(one, other)
            copy.tensors[name], copy.tensors[partner] = copy.tensors[partner], copy.tensors[name]

    return damage


def take(pattern: str, donor: str | None = None) -> Damage:
    """These tensors become those of another checkpoint in the corpus, or of the reference."""

    def damage(copy: Copy) -> None:
        theirs = read_tensors(copy.corpus / donor if donor else copy.reference)
        drop(pattern)(copy)
        copy.tensors.update({name: theirs[name] for name in matching(theirs, pattern)})

    return damage


def edit_json(file: str, edit: Callable[[Any], object]) -> Damage:
    def damage(copy: Copy) -> None:
        content = read_json(copy.folder / file)
        edit(content)
        write_json(copy.folder / file, content)

    return damage


def setting(path: str, value: Any, file: str = CONFIG) -> Damage:
    def edit(content: Any) -> None:
        *parents, key = path.split(".")
        for parent in parents:
            content = content[parent]
        content[key] = value

    return edit_json(file, edit)


def ignore(entry: str) -> Damage:
    return edit_json(CONFIG, lambda config: config["quantization_config"]["ignore"].append(entry))


def rewrite(file: str, edit: Callable[[bytes], bytes]) -> Damage:
    def damage(copy: Copy) -> None:
        path = copy.folder / file
        content = edit(path.read_bytes())
        path.unlink()
        path.write_bytes(content)

    return damage


def remove(file: str) -> Damage:
    return lambda copy: (copy.folder / file).unlink()


def in_last_shard(make: Callable[[str], Damage]) -> Damage:
    def damage(copy: Copy) -> None:
        shard = max(copy.shard_of.values())
        copy.places.append(shard)
        make(shard)(copy)

    return damage


def zero_tail(shard: str) -> Damage:
    """The file has its full length, as one that was allocated first, but its end is unwritten."""

    def damage(copy: Copy) -> None:
        rewrite(shard, lambda data: data[:-100_000] + bytes(100_000))(copy)
        for name, tensor in read_tensors(copy.folder).items():
            if not torch.equal(tensor.float(), copy.tensors[name].float()):
                copy.places.append(name.rpartition(".")[0])

    return damage


def unlist(shard: str) -> Damage:
    """vLLM reads only the files that the index lists."""

    def damage(copy: Copy) -> None:
        kept = {name: file for name, file in copy.shard_of.items() if file != shard}
        copy.places += [name.rpartition(".")[0] for name in copy.shard_of if name not in kept]
        setting("weight_map", kept, INDEX)(copy)

    return damage


def move_outside(shard: str) -> Damage:
    def damage(copy: Copy) -> None:
        (copy.folder / shard).rename(copy.folder.parent / shard)
        rewrite(INDEX, lambda text: text.replace(shard.encode(), f"../{shard}".encode()))(copy)

    return damage


def stale_copy(name: str) -> Damage:
    """A second, wrong tensor of this name in another shard. vLLM keeps the one it reads last."""

    def damage(copy: Copy) -> None:
        shard = max(set(copy.shard_of.values()) - {copy.shard_of[name]})
        copy.places += [shard, copy.shard_of[name]]
        held = {k: v for k, v in copy.tensors.items() if copy.shard_of[k] == shard}
        write_shard(copy.folder / shard, held | {name: torch.ones_like(copy.tensors[name])})

    return damage


def truncate_nvfp4(pattern: str) -> Damage:
    """Rounds the reference toward zero, with the scales that are there."""

    def damage(copy: Copy) -> None:
        source, grid = read_tensors(copy.reference), torch.tensor([0.5, 1, 1.5, 2, 3, 4, 6])
        for name in names(copy, f"{pattern}.weight_packed"):
            stem = name.removesuffix("_packed")
            step = copy.tensors[f"{stem}_scale"].float() / copy.tensors[f"{stem}_global_scale"]
            scaled = source[stem].float() / step.repeat_interleave(16, 1)
            codes = (torch.bucketize(scaled.abs(), grid, right=True) + 8 * (scaled < 0)).byte()
            copy.tensors[name] = codes[:, ::2] | (codes[:, 1::2] << 4)

    return damage


def quantize_router(module: str) -> Damage:
    """To int8, with a config to match."""

    def damage(copy: Copy) -> None:
        weight = copy.tensors[f"{module}.weight"].float()
        scale = weight.abs().amax(1, keepdim=True) / 127
        copy.tensors[f"{module}.weight"] = (weight / scale).round().to(torch.int8)
        copy.tensors[f"{module}.weight_scale"] = scale.bfloat16()
        others = [x.removesuffix(".weight") for x in names(copy, "*.gate.weight")]
        setting("quantization_config.ignore", ["lm_head", *sorted({*others} - {module})])(copy)

    return damage


def leave_source_scale(module: str) -> Damage:
    """An fp8 source's codes were taken for its weights, and its scales copied through."""

    def damage(copy: Copy) -> None:
        scale = copy.tensors[f"{module}.weight_scale"]
        blocks = [-(-size // 128) for size in copy.tensors[f"{module}.weight"].shape]
        copy.tensors[f"{module}.weight_scale_inv"] = torch.full(blocks, scale.max().item())
        copy.tensors[f"{module}.weight_scale"] = scale / scale.max()

    return damage


def widen_nvfp4_experts(copy: Copy) -> None:
    """By 16 channels of zeros: the same function, but at tp 2 the split cuts a group."""
    for name in names(copy, "*.experts.*.weight_packed"):
        scale = name.replace("_packed", "_scale")
        down = ".down_proj." in name
        for key, columns, byte in ((name, 8, 0), (scale, 1, 0x38)):
            sides = (0, columns) if down else (0, 0, 0, 16)
            stored = copy.tensors[key].view(torch.uint8)
            copy.tensors[key] = torch.nn.functional.pad(stored, sides, value=byte)
        copy.tensors[scale] = copy.tensors[scale].view(E4M3)
    key = "moe_intermediate_size"
    setting(key, read_json(copy.folder / CONFIG)[key] + 16)(copy)


def untie_without_eos(copy: Copy) -> None:
    head = copy.tensors["model.embed_tokens.weight"].clone()
    head[read_json(copy.folder / CONFIG)["eos_token_id"]] = 0
    copy.tensors["lm_head.weight"] = head
    setting("tie_word_embeddings", False)(copy)


def swap_tokens(tokenizer: Any) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["Ġyes"], vocabulary["Ġno"] = vocabulary["Ġno"], vocabulary["Ġyes"]


def halve_merges(tokenizer: Any) -> None:
    merges = tokenizer["model"]["merges"]
    del merges[len(merges) // 2 :]
