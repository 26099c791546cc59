"""A respondent as one of the harness's models. It makes the tokens that the harness's HFLM does."""

import sys
from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from qconvert.calibration.limits import check_vocabulary
from qconvert.checks.accuracy.replies import (
    OPENING_TOKENS,
    after_thoughts,
    before,
    without_special_tokens,
)
from qconvert.checks.accuracy.requests import (
    Completion,
    Continuation,
    Likelihood,
    Prompting,
    Respondent,
)
from qconvert.errors import QconvertError
from qconvert.options import SCORED_REPLY_TOKENS, VerifyOptions

Place = tuple[str, int]  # a task, and a row of it


class HarnessModel(TemplateLM):
    """`prompts_cut` and `replies_cut` gather the rows to which that happened."""

    def __init__(
        self, respondent: Respondent, prompting: Prompting, options: VerifyOptions
    ) -> None:
        super().__init__()
        self.checkpoint, self.tokenizer, _, room = prompting
        self.room = room if room < sys.maxsize else resolve_max_length(None, self.tokenizer)
        self.respondent, self.options = respondent, options
        self.prompts_cut, self.replies_cut = set[Place](), set[Place]()
        self._start = self.tokenizer.decode([self.prefix_token_id])
        self._places: list[Place] = []

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id or 0

    @property
    def prefix_token_id(self) -> int:
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self.checkpoint.name

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._start)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def loglikelihood(self, requests: Sequence[Any], **_: Any) -> list[Any]:
        self._places = [(x.task_name, x.doc_id) for x in requests]
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[Likelihood]:
        asked = []
        for place, (_texts, context, choice) in zip(self._places, requests, strict=True):
            if not 0 < len(choice) <= self.room:
                message = f"{place[0]}, row {place[1] + 1} has a choice of {len(choice)} tokens"
                raise QconvertError(message, f"give it from 1 to {self.room:,}")
            ids = (context or [self.prefix_token_id]) + choice
            asked.append(Continuation(self._fitted(ids, self.room + 1, place), len(choice)))
        return self.respondent.weigh(asked)

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        owners, asked = [], []
        for at, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.room, 1):
                context, scored = make_disjoint_window(window)
                owners.append(at)
                asked.append(Continuation(context + scored, len(scored)))
        totals = [0.0] * len(requests)
        for at, likelihood in zip(owners, self.respondent.weigh(asked), strict=True):
            totals[at] += likelihood.logprob
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        """A request that is repeated, for a vote among samples, is answered once."""
        distinct, texts = list({id(x): x for x in requests}.values()), {}
        asked, plain = list(map(self._completion, distinct)), without_special_tokens(self.tokenizer)
        is_chat = self.options.apply_chat_template
        # In a chat the model ends its reply itself, and its thoughts may hold any text.
        replies = self.respondent.complete([x._replace(until=()) if is_chat else x for x in asked])
        for request, own, reply in zip(distinct, asked, replies, strict=True):
            said = reply.text
            if is_chat:
                said = after_thoughts(said, self.tokenizer.decode(own.prompt[-OPENING_TOKENS:]))
                said = said if said == reply.text else said.lstrip()
            answer = before(said, own.until)
            texts[id(request)] = plain(answer)
            if reply.is_cut and answer == said:
                self.replies_cut.add((request.task_name, request.doc_id))
        return [texts[id(x)] for x in requests]

    def _completion(self, request: Any) -> Completion:
        context, given = request.args
        settings = normalize_gen_kwargs(given, SCORED_REPLY_TOKENS)
        length = self.options.max_new_tokens or settings["max_gen_toks"]
        if length >= self.room:
            raise QconvertError(
                f"{request.task_name} allows replies of {length:,} tokens, which leaves no room "
                f"for a prompt in a context of {self.room:,}",
                "lower --max-new-tokens",
            )
        ids, place = self.tok_encode(context), (request.task_name, request.doc_id)
        prompt = self._fitted(ids or [self.prefix_token_id], self.room - length, place)
        return Completion(prompt, length, tuple(settings["until"]))

    def _fitted(self, ids: list[int], room: int, place: Place) -> list[int]:
        """The end is kept, as the harness does, so that the scores are its own."""
        check_vocabulary(max(ids), self.checkpoint)
        if len(ids) > room:
            self.prompts_cut.add(place)
        return ids[-room:]
