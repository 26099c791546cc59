"""`--score`: the exam that the user's own rows make."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qconvert.calibration.data import file_types
from qconvert.calibration.data.columns import plain_name
from qconvert.calibration.data.questions import Question, read_questions
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.values import as_json, is_blank, unpacked
from qconvert.calibration.image_samples import image_sample
from qconvert.calibration.limits import check_vocabulary
from qconvert.calibration.tokens import prompt_tokens
from qconvert.checks.accuracy.replies import (
    OPENING_TOKENS,
    after_thoughts,
    before,
    without_special_tokens,
)
from qconvert.checks.accuracy.requests import Completion, Marked, Prompting, Respondent, Sheet
from qconvert.checks.accuracy.scorers import SCORERS
from qconvert.errors import QconvertError
from qconvert.options import SCORED_REPLY_TOKENS, VerifyOptions
from qconvert.progress import say
from qconvert.reports.text import printable

NAME = "data"
_LEAST_REPLY_TOKENS = 16
_IMAGE_ROWS_AT_ONCE = 32  # their pixels are held meanwhile
_QUOTED_CHARACTERS = 60
_SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|NAME\?|(NULL|NUM|REF|VALUE|ERROR|SPILL)!)")


@dataclass(frozen=True)
class OwnRows:
    """`accepted` has each question's answers, as the scorer has read them."""

    scorer: str
    questions: Sequence[Question]
    accepted: Sequence[Sequence[Any]]
    length: int

    def check(self, prompting: Prompting) -> None:
        for question in self.questions:
            self._request(question.prompt, prompting)

    def take(self, respondent: Respondent, prompting: Prompting) -> list[Sheet]:
        tokenizer, rows = prompting.tokenizer, dict[int, Marked]()
        plain, matches = without_special_tokens(tokenizer), SCORERS[self.scorer].matches
        for group in self._groups():
            requests = [self._request(self.questions[at].prompt, prompting) for at in group]
            for at, asked, reply in zip(
                group, requests, respondent.complete(requests), strict=True
            ):
                opening = tokenizer.decode(asked.prompt[-OPENING_TOKENS:])
                whole = plain(after_thoughts(reply.text, opening)).lstrip()
                said, question = before(whole, asked.until), self.questions[at]
                is_right = any(matches(said, answer) for answer in self.accepted[at])
                told = _place(question, self.questions), _asked(question), _shown(question.answer)
                rows[at] = Marked(*told, said.strip(), is_right, reply.is_cut and said == whole)
        return [Sheet(NAME, self.scorer, [rows[at] for at in sorted(rows)])]

    def _groups(self) -> Iterator[list[int]]:
        texts = [at for at, x in enumerate(self.questions) if not x.prompt.images]
        images = [at for at, x in enumerate(self.questions) if x.prompt.images]
        yield from [texts] * bool(texts)
        for start in range(0, len(images), _IMAGE_ROWS_AT_ONCE):
            yield images[start : start + _IMAGE_ROWS_AT_ONCE]

    def _request(self, row: Row, prompting: Prompting) -> Completion:
        checkpoint, tokenizer, processor, room = prompting
        is_chat = bool(tokenizer.chat_template or row.images)
        if row.images and not hasattr(processor, "image_processor"):
            message = f"{row.origin} has an image, and {checkpoint.name} cannot be shown one here"
            raise QconvertError(message, "score images on a vision model, without a server")
        if row.images:
            ids: list[int] = image_sample(row, processor, checkpoint, 0, open_reply=True)
        elif not is_chat and len(row.messages) == 1 and not row.tools:  # a base model continues it
            ids = prompt_tokens(replace(row, text=row.plain_text, messages=()), tokenizer)
        else:
            ids = prompt_tokens(row, tokenizer)
        check_vocabulary(max(ids), checkpoint)
        if len(ids) + min(self.length, _LEAST_REPLY_TOKENS) > room:
            raise QconvertError(
                f"{row.origin} has a prompt of {len(ids):,} tokens, which leaves no room for a "
                f"reply in a context of {room:,}",
                "shorten that row, or remove it: a prompt that was cut would be another question",
            )
        # A base model has learnt no end of a reply, and would go on to questions of its own.
        return Completion(ids, min(self.length, room - len(ids)), ("\n\n",) * (not is_chat), True)


def own_rows(options: VerifyOptions) -> OwnRows:
    """Refuses a row that cannot be scored, by its line."""
    assert options.score and options.data
    questions = read_questions(options.data, options.limit, options.columns)
    accepted = accepted_answers(questions, options.score)
    say(printable(_account(questions, options.score)))
    length = options.max_new_tokens or SCORED_REPLY_TOKENS
    return OwnRows(options.score, questions, accepted, length)


def accepted_answers(questions: Sequence[Question], scorer: str) -> list[list[Any]]:
    return [_accepted(question, scorer) for question in questions]


def _accepted(question: Question, scorer: str) -> list[Any]:
    origin, answers = question.prompt.origin, _alternatives(question, scorer)
    quoted = printable(_shown(question.answer)[:_QUOTED_CHARACTERS])
    if not answers or _SPREADSHEET_ERROR.fullmatch(str(question.answer).strip()):
        message = f"{origin} has no answer, only {quoted}"
        raise QconvertError(message, "give it one, or remove the row")
    try:
        return list(map(SCORERS[scorer].read, answers))
    except ValueError as error:
        hint = "correct that row, or choose another --score"
        if isinstance(question.answer, dict):
            hint = f"use --score json, or end --columns with {question.answer_column}.KEY"
        message = f"the answer of {origin} {error}, as --score {scorer} needs: {quoted}"
        raise QconvertError(message, hint) from error


def _alternatives(question: Question, scorer: str) -> list[Any]:
    """A list is of answers that are all accepted, unless it is itself the JSON that is wanted."""
    answer, is_plural = question.answer, plain_name(question.answer_column) == "answers"
    if scorer == "json" and not is_plural:
        return [after_thoughts(answer) if isinstance(answer, str) else answer]
    is_cell = file_types.kind_of(Path(question.prompt.origin.file)) in file_types.CSV
    if isinstance(inner := unpacked(answer), list):
        is_texts = all(isinstance(x, str) for x in inner)
        answer = inner if is_plural or (is_cell and (is_texts or scorer == "number")) else answer
    listed = answer if isinstance(answer, list) else [answer]
    stated = (after_thoughts(x) if isinstance(x, str) else x for x in listed)
    return [x for x in stated if not is_blank(x)]


def _place(question: Question, questions: Sequence[Question]) -> str:
    origin = question.prompt.origin
    has_others = questions[0].prompt.origin.file != questions[-1].prompt.origin.file
    return f"{Path(origin.file).name}, {origin.place}" if has_others else origin.place


def _asked(question: Question) -> str:
    row = question.prompt
    return "".join(f"[{Path(x.name).name}] " for x in row.images) + row.messages[-1]["content"]


def _shown(answer: object) -> str:
    return answer if isinstance(answer, str) else as_json(answer)


def _account(questions: Sequence[Question], scorer: str) -> str:
    origins = [x.prompt.origin for x in questions]
    files = list(dict.fromkeys(x.file for x in origins))
    source = files[0] + f" and {len(files) - 1} more" * (len(files) > 1)
    names = {
        "prompt": [name for x in origins for name in x.columns],
        "answer": [x.answer_column or "the assistant's last message" for x in questions],
        "not read": [name for x in origins for name in x.unread],
    }
    lines = [f"  {label:<10}{', '.join(dict.fromkeys(x))}" for label, x in names.items() if x]
    rows = f"{len(questions):,} row{'s' * (len(questions) > 1)}"
    return "\n".join([f"To score by {scorer}: {rows}, from {source}", *lines])
