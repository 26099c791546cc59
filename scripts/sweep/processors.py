"""A type's own processor, set to make few tokens of an image, and the ids that its config needs."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from .configs import AUDIO_SECONDS, Settings, patch_and_image_side, sections_of, value_of
from .entries import FACTS, Entry, merged
from .tokenizer import BOS, EOS, chat_template, make_tokenizer

_PART_CLASSES = {
    "image_processor": IMAGE_PROCESSOR_MAPPING_NAMES,
    "video_processor": VIDEO_PROCESSOR_MAPPING_NAMES,
    "feature_extractor": FEATURE_EXTRACTOR_MAPPING_NAMES,
    "audio_processor": FEATURE_EXTRACTOR_MAPPING_NAMES,
}
_QUOTED_MARKER = re.compile(r'"(</?[\w|:-]+>|\[[A-Z_]+\])"')
_ID_KEY = re.compile(r"(\w+?)(?:_token_id|_token_index|(?<!layer)_id)")
_USUAL_SPELLING = {"cls": BOS, "decoder_start": BOS, "sep": EOS, "eod": EOS}
_FEW_TOKENS = {
    "max_soft_tokens": 70,  # the least that Gemma 4 allows
    "min_image_tokens": 4,
    "max_image_tokens": 16,
    "min_num_patches": 16,
    "max_num_patches": 64,
    "max_crops": 1,
    "max_slice_nums": 1,
    "max_image_tiles": 2,
}


def processor_facts(entry: Entry) -> Settings:
    own = FACTS["processor"].get(entry.model_type, {})
    name = _listed(PROCESSOR_MAPPING_NAMES, entry, own)
    return merged({"class": name} | FACTS["processor"].get(name, {}), own)


def save_processor(entry: Entry, config: Any, folder: Path) -> None:
    """Or only a tokenizer, for a model of text alone. Sets the config's token ids to match."""
    facts = processor_facts(entry)
    chats = entry.kind != "pooling" and not config.is_encoder_decoder
    tokenizer = make_tokenizer(chats, facts.get("named", "").split())
    if not chats and (positions := value_of(config, "max_position_embeddings")):
        tokenizer.model_max_length = min(positions, 500)
    if entry.kind == "text" or (entry.kind == "pooling" and not value_of(config, "vision_config")):
        _set_ids(config, {}, tokenizer, None)
        tokenizer.save_pretrained(folder)
        return

    cls = getattr(transformers, facts["class"])
    markers = _QUOTED_MARKER.findall(Path(inspect.getfile(cls)).read_text("utf-8"))
    tokenizer.add_tokens([*markers, *facts.get("markers", [])], special_tokens=True)
    parts, absent = {}, {}
    for part in (x for x in cls.get_attributes() if x != "tokenizer"):
        name = _listed(_PART_CLASSES[part], entry, facts)
        try:
            parts[part] = _part(getattr(transformers, name), config, facts.get(part, {}))
        except ImportError:
            # The files must be whole all the same, as a download's are without that package.
            parts[part] = transformers.WhisperFeatureExtractor()
            absent[part] = {"feature_extractor_type": name}
            if bins := value_of(config, "num_mel_bins"):
                absent[part]["feature_size"] = bins
    processor = cls(
        tokenizer=tokenizer, **parts, **_options(cls, config) | facts.get("options", {})
    )
    _set_ids(config, facts, tokenizer, processor)
    if chats:
        bracketed = "{vision_start}{image}{vision_end}"
        usual = bracketed if "vision_end_token_id" in vars(config) else "{image}"
        image = facts.get("image", usual) if "image_processor" in parts else ""
        audio = facts.get("audio", "{audio}") if getattr(config, "audio_token_id", None) else ""
        image, audio = (
            re.sub(r"{(\w+)}", lambda x: _spelled(x[1], facts, tokenizer, processor), text)
            for text in (image, audio)
        )
        tokenizer.chat_template = processor.chat_template = chat_template(image, audio)
    processor.save_pretrained(folder)
    if absent:
        path = folder / "processor_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | absent, indent=2))


def _listed(table: Any, entry: Entry, facts: Settings) -> Any:
    found = table.get(entry.model_type) or table.get(facts.get("like"))
    return found.get("torchvision", found.get("pil")) if isinstance(found, dict) else found


def _part(cls: Any, config: Any, facts: Settings) -> Any:
    """An image processor, a video processor or a feature extractor that suits the config."""
    default = cls(**facts)
    patch, side = patch_and_image_side(config)
    wanted: Settings = _FEW_TOKENS | {
        "patch_size": patch,
        "scale_resolution": side,
        "image_grid_pinpoints": value_of(config, "image_grid_pinpoints"),
        "feature_size": value_of(config, "num_mel_bins"),
        "chunk_length": AUDIO_SECONDS,
    }
    if "max_patches" in vars(cls) and not hasattr(default, "merge_size"):
        wanted["max_patches"] = 2  # tiles
    for key in ("size", "crop_size", "max_image_size"):
        if (size := getattr(default, key, None)) and not isinstance(size, int):
            wanted[key] = {edge: side for edge, value in dict(size).items() if value}
    if wanted.get("size", {}).keys() == {"shortest_edge", "longest_edge"}:  # numbers of pixels
        wanted["size"] = {"shortest_edge": (4 * patch) ** 2, "longest_edge": (8 * patch) ** 2}
    taken = {key: x for key, x in wanted.items() if x and getattr(default, key, None)}
    return cls(**taken | facts)


def _options(cls: Any, config: Any) -> Settings:
    strategy = value_of(config, "vision_feature_select_strategy")
    wanted = {
        "patch_size": patch_and_image_side(config)[0],
        "spatial_merge_size": value_of(config, "spatial_merge_size"),
        "vision_feature_select_strategy": strategy,
        "num_additional_image_tokens": int(strategy == "default"),  # CLIP's class token
    }
    return {key: x for key, x in wanted.items() if key in inspect.signature(cls).parameters}


def _spelled(name: str, facts: Settings, tokenizer: Any, processor: Any) -> str:
    """The token for a role such as `image`, which is added to the tokenizer if it is new."""
    known = [facts.get("spelling", {}).get(name), _USUAL_SPELLING.get(name)]
    known += [getattr(owner, f"{name}_token", None) for owner in (tokenizer, processor)]
    token = str(next(filter(None, known), f"<|{name}|>"))
    tokenizer.add_tokens([token], special_tokens=True)
    return token


def _set_ids(config: Any, facts: Settings, tokenizer: Any, processor: Any) -> None:
    for section in sections_of(config):
        for key in list(vars(section)):
            if found := _ID_KEY.fullmatch(key):
                token = _spelled(found[1], facts, tokenizer, processor)
                setattr(section, key, tokenizer.convert_tokens_to_ids(token))
    if "vocabulary_map" in vars(config):  # Emu3 spells an image in tokens of its vocabulary
        codes = [f"<|visual token {code:06}|>" for code in range(config.vq_config.codebook_size)]
        tokenizer.add_tokens(names := [*codes, "<|extra_200|>"], special_tokens=True)
        ids = dict(zip(names, tokenizer.convert_tokens_to_ids(names), strict=True))
        config.vocabulary_map = ids | {"<image>": tokenizer.image_token_id}
