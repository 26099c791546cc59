"""The names that data sets give their columns, and the user's own choice among them."""

import re
from collections.abc import Sequence

from qconvert.errors import QconvertError

Columns = str | Sequence[str] | None

CONVERSATION = (
    *("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns"),
    *("contents", "texts", "chat_messages"),
)
# A list of bare strings is the two sides in turn. Under other names it may be one side's alone.
ALTERNATING = ("conversations", "conversation", "chat", "dialog", "dialogue")
HISTORY = ("history", "chat_history")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
# The parts of a request, and then of a reply, in the order in which they are joined.
PROMPT = ("prompt", "instruction", "question", "input", "context")
REQUEST = (
    *("query", "problem", "inputs", "user_prompt", "user_message", "user_input", "request"),
    *("input_text", "contexts", "retrieved_contexts", "choices", "options"),
)
REPLY = (
    *("reasoning", "rationale", "thinking", "cot", "complex_cot", "chain_of_thought"),
    *("solution", "response", "completion", "answer", "output", "answers", "outputs", "reply"),
    *("output_text", "target_text", "assistant", "assistant_response", "bot", "chosen"),
    *("preferred_output", "final_answer", "explanation"),
)
# Logs keep settings and ids under these names too, as in `thinking: true`.
ALSO_SETTINGS = ("reasoning", "thinking", "cot", "assistant", "bot", "request", "options")
SPEAKER = ("user", "human")  # a request where the row has no other; elsewhere an account's name
# A reply where the row has no other; elsewhere what its reply is graded against.
EXPECTED = (
    *("target", "targets", "ground_truth", "reference", "expected", "expected_output", "ideal"),
    *("summary", "highlights", "caption"),
)
TEXT = ("text", "content", "code", "document", "article", "passage", "sentence", "page_content")
# The text of a row that has no other.
LAST_RESORT = (
    *("body", "message", "review", "review_text", "review_body", "comment", "comment_text"),
    *("tweet", "post", "story", "essay", "abstract", "description"),
)
TOOLS = ("tools", "functions")
IMAGES = ("images", "image", "image_path", "image_url")
AUDIO = ("audio", "audios", "audio_path", "audio_filepath", "audio_file", "audio_url", "wav")
FILES = ("file_name", "filename", "file", "file_path", "path")  # audio, if they end as audio does
TRANSCRIPT = (
    *("raw_transcription", "transcription", "transcript", "sentence", "text", "raw_text"),
    *("normalized_text", "caption"),
)
LANGUAGE = ("language", "lang", "locale", "source_lang")
KIND = ("kind", "category", "domain")

# For a pooling model, a row may be a query with its documents, or a pair of texts.
QUERIES = (
    *("query", "question", "anchor", "premise", "sentence1", "sentence_1", "sentence_a"),
    *("text1", "text_1", "text_a", "question1"),
)
DOCUMENTS = (
    *("document", "documents", "doc", "docs", "passage", "passages", "text", "texts", "context"),
    *("positive", "positives", "pos", "positive_passages", "answer", "candidates"),
    *("negative", "negatives", "neg", "negative_passages", "hard_negative", "hard_negatives"),
    *("hypothesis", "sentence2", "sentence_2", "sentence_b", "text2", "text_2", "text_b"),
    *("text_pair", "question2"),
)

KNOWN = frozenset(
    (*CONVERSATION, *HISTORY, *SYSTEM, *PROMPT, *REQUEST, *REPLY, *SPEAKER, *TEXT, *IMAGES)
)
HEADINGS = KNOWN.union(LAST_RESORT, AUDIO, ("transcription", "transcript"))
# Such a column tells of the row, and holds nothing that a model is shown.
_ABOUT_THE_ROW = re.compile(
    r"(^|_)(id|url|link|source|title|name|path|file|author|licen[cs]e|date|time|timestamp|info"
    r"|note|comment|remark|tag|keyword|kind|category|domain|topic|subject|model|usage|header"
    r"|user_agent|config|format|stop|score|rating|feedback|critique|type|status|annotation"
    r"|moderation|finish_reason|headline|html|at)s?$|^description$"
    r"|(^|_)(meta|metadata|original|error|rejected|non_preferred)(_|$)"
)
_PART_WORD = re.compile(
    r"(^|_)(system|prompt|instruction|question|query|input|context|doc|document|passage|persona"
    r"|history|message|turn|reasoning|thinking|thought|cot|answer|response|solution|output"
    r"|completion|continuation|reply|translation|text|content|body|code)s?(_|$|\d|')"
)
_REPLY_WORD = re.compile(
    r"(^|_)(answer|response|solution|output|completion|reply|generat\w+?)s?(_|$)"
)

HINT = (
    "pass --columns with those that hold the text, or give each row `text`, `messages`, `image`, "
    "or `prompt` and `response`"
)


def plain_name(name: object) -> str:
    """`System Prompt` and `systemPrompt` are `system_prompt`."""
    name = str(name).strip()
    if name.lower() in KNOWN:
        return name.lower()
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def is_metadata(name: str) -> bool:
    return name in EXPECTED or bool(_ABOUT_THE_ROW.search(name))


def is_like_a_part(name: str) -> bool:
    """Such as `retrieved_docs` or `answer_2`: what a model may have been shown, or have said."""
    is_about = is_metadata(name) or name.startswith(("raw_", "label_"))
    return (name in KNOWN or bool(_PART_WORD.search(name))) and not is_about


def is_like_a_reply(name: str) -> bool:
    """Such as `model_response`, `best_answer` or `generated_text`."""
    return bool(_REPLY_WORD.search(name)) and not is_metadata(name)


def parse_columns(columns: Columns) -> list[str] | None:
    """From `--columns A,B`, or from a list of names."""
    if columns is None:
        return None
    names = [name.strip() for name in (columns.split(",") if isinstance(columns, str) else columns)]
    if not names or not all(names):
        raise QconvertError(
            f"--columns cannot be {columns!r}", "name the columns that hold the text, such as A,B"
        )
    return names
