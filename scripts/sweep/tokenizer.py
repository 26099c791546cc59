"""A small tokenizer, trained on qconvert's bundled texts so that nothing is downloaded."""

import json
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

PAD, BOS, EOS = "<pad>", "<s>", "</s>"
_TRAINED_TOKENS = 2048
_RESERVED = [f"<|reserved_{number}|>" for number in range(3, 32)]  # Voxtral's audio token is 24
_TEMPLATE = """{{ bos_token }}
{%- for message in messages %}[{{ message.role }}]
{% if message.content is string %}{{ message.content }}
{%- else %}{% for part in message['content'] %}
{%- if part.type == 'text' %}{{ part.text }}
{%- elif 'audio' in part.type %}@AUDIO
{%- else %}@IMAGE{% endif %}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}
{%- if add_generation_prompt %}[assistant]
{% endif %}"""


def chat_template(image: str = "", audio: str = "") -> str:
    return _TEMPLATE.replace("@IMAGE", image).replace("@AUDIO", audio)


def make_tokenizer(chats: bool, named: Iterable[str] = ()) -> PreTrainedTokenizerFast:
    """One that does not chat puts a token before and after each text, as BERT's does."""
    core = Tokenizer.from_str(_trained())
    if not chats:
        core.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A {EOS}",
            pair=f"{BOS} $A {EOS} $B {EOS}",
            special_tokens=[(token, core.token_to_id(token)) for token in (BOS, EOS)],
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=PAD,
        bos_token=BOS,
        eos_token=EOS,
        chat_template=chat_template() if chats else None,
        extra_special_tokens={f"{name}_token": f"<|{name}|>" for name in named},
    )


@cache
def _trained() -> str:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_TRAINED_TOKENS,
        special_tokens=[PAD, BOS, EOS, *_RESERVED],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    paths = sorted(files("qconvert").joinpath("calibration/text/calibration").iterdir(), key=str)
    rows = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    core.train_from_iterator(_strings(rows), trainer)
    return core.to_str()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
