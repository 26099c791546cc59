"""Whether each file that a server reads beside the weights is there, and can be read."""

import re
from collections.abc import Iterator

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer

from qconvert import rules
from qconvert.calibration.tokens import has_tokenizer
from qconvert.checkpoint.json_files import loosely, read_text
from qconvert.checkpoint.loader_files import IMAGE_PROCESSOR, PROCESSOR
from qconvert.checkpoint.read import Checkpoint, has_processor
from qconvert.checks.pooling.files import check_steps
from qconvert.checks.static.side_files import (
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SideFiles,
)
from qconvert.checks.static.vocabulary import check_vocabulary
from qconvert.checks.template_worker import environment, in_plain_jinja
from qconvert.errors import QconvertError, first_line
from qconvert.findings import Finding, Severity
from qconvert.models.blueprint import Blueprint
from qconvert.models.drafts import draft_method
from qconvert.models.lookup import blueprint_of, takes_audio
from qconvert.models.sections import has_vision
from qconvert.servers.vllm.architectures.runner import is_pooling

_SLOW_TOKENIZER_FILES = ("vocab.json", "merges.txt")  # not read if there is a tokenizer.json
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.(\w+)[ \t]+import", re.MULTILINE)
_LONGEST_TEMPLATE = 1 << 18


def check_files(files: SideFiles) -> Iterator[Finding]:
    for file, why in files.unreadable.items():
        is_spare = file in _SLOW_TOKENIZER_FILES and files.has(TOKENIZER)
        yield rules.finding("file-damaged", file, why, severity="warning" if is_spare else "error")
    yield from _check_tokenizer(files)
    yield from check_vocabulary(files)
    yield from check_steps(files.checkpoint.location)
    yield from _check_templates(files)
    if draft_method(files.checkpoint.stored):  # the target brings the tokenizer, and vLLM the code
        return
    is_native = isinstance(blueprint_of(files.checkpoint.config), Blueprint)
    for file in missing_code(files):
        yield lost_code(file, "warning" if is_native else "error")
    if not has_tokenizer(files.checkpoint):
        message = "there are no tokenizer files"
        fix = "copy them from the original model, or serve with --tokenizer"
        yield rules.finding("file-missing", TOKENIZER, message, fix, severity="warning")
    yield from check_processor_files(files.checkpoint)


def check_processor_files(checkpoint: Checkpoint) -> Iterator[Finding]:
    """A model for audio can be quantized without them. Its reference shows if they were lost."""
    if has_processor(checkpoint):
        return
    if takes_audio(checkpoint):
        message = "there are no processor files, without which a server takes no audio"
        fix = "copy them from the model that it was trained from, or quantize with --tokenizer"
        yield rules.finding("file-missing", PROCESSOR, message, fix, severity="warning")
    elif has_vision(checkpoint.config):
        message = "there are no processor files, so a server cannot start"
        is_for_text = is_pooling(checkpoint)  # its text side may be all that is wanted
        message += " unless it is told to take no images" * is_for_text
        fix = "copy them from the original model, as `qconvert repair --reference` does"
        yield rules.finding(
            "file-missing",
            IMAGE_PROCESSOR,
            message,
            fix,
            severity="warning" if is_for_text else "error",
        )


def _check_tokenizer(files: SideFiles) -> Iterator[Finding]:
    if TOKENIZER not in files.objects:
        return
    try:
        Tokenizer.from_file(str(files.checkpoint.location.path(TOKENIZER)))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the library is no Exception
        message = f"{TOKENIZER} does not load: {first_line(error)}"
        yield rules.finding("file-damaged", TOKENIZER, message)
        return
    # sentence-transformers saves both, and cuts its inputs there on purpose.
    for key in () if is_pooling(files.checkpoint) else ("truncation", "padding"):
        if setting := files.json(TOKENIZER).get(key):
            length = setting.get("max_length") if isinstance(setting, dict) else None
            effect = f"cuts every prompt to {length} tokens" if length else "pads its prompts"
            message = (
                f"{key} was left on in {TOKENIZER}: transformers turns it off for each call, "
                f"but a server or router that reads the file itself {effect}"
            )
            yield rules.finding("tokenizer-setting", f"{TOKENIZER}: {key}", message)


def _check_templates(files: SideFiles) -> Iterator[Finding]:
    """Parsed, never run."""
    if TEMPLATE in files.texts and TEMPLATE not in files.templates:
        yield rules.finding("file-damaged", TEMPLATE, f"{TEMPLATE} is empty, so chat requests fail")
    parser = environment()
    for file, template in files.templates.items():
        try:
            if len(template) <= _LONGEST_TEMPLATE:
                parser.parse(in_plain_jinja(template))
        except (TemplateSyntaxError, RecursionError, ValueError) as error:
            message = f"the chat template in {file} is invalid: {first_line(error)}"
            yield rules.finding("file-damaged", file, message)


def lost_code(file: str, severity: Severity) -> Finding:
    message = f"auto_map needs {file}, which is absent: with --trust-remote-code no server starts"
    fix = "copy it from the original model, or remove auto_map if transformers knows the family"
    return rules.finding("file-missing", file, message, fix, severity=severity)


def missing_code(files: SideFiles) -> list[str]:
    """The Python files that an `auto_map` names, or that those import. None is run."""
    settings = map(files.json, (TOKENIZER_CONFIG, IMAGE_PROCESSOR, PROCESSOR))
    owners = [files.checkpoint.config, *settings]
    entries = [x for owner in owners for x in loosely(owner, "auto_map", dict).values()]
    classes = [x for entry in entries for x in (entry if isinstance(entry, list) else [entry])]
    # `org/name--module.Class` lies in another repository.
    needed = {f"{x.rpartition('.')[0]}.py" for x in classes if isinstance(x, str) and "--" not in x}
    present, read = set(files.checkpoint.location.files), set[str]()
    while unread := needed & present - read:
        read |= unread
        for path in map(files.checkpoint.location.path, unread):
            try:
                needed |= {f"{name}.py" for name in _RELATIVE_IMPORT.findall(read_text(path))}
            except QconvertError:
                present.discard(path.name)
    return sorted(needed - present)
