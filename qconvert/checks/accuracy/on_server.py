"""A running server as a respondent."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from qconvert.calibration.chat import Tokenizer
from qconvert.checks.accuracy.requests import Completion, Continuation, Likelihood, Reply
from qconvert.checks.endpoint import api
from qconvert.checks.endpoint.api import Endpoint
from qconvert.checks.endpoint.client import RequestError
from qconvert.progress import progress
from qconvert.runtime.memory import batched

# Of one request, which must end within its time limit, and its answer within the limit of bytes.
_PROMPTS_AT_ONCE = 32
_TOKENS_AT_ONCE = 1 << 15
_MOST_STOP_TEXTS = 4  # OpenAI's limit; the exam cuts the reply at the others


@dataclass(frozen=True)
class OnServer:
    endpoint: Endpoint
    tokenizer: Tokenizer
    stop: set[int]

    def complete(self, requests: Sequence[Completion]) -> list[Reply]:
        alike: dict[tuple[int, tuple[str, ...]], list[int]] = defaultdict(list)
        for at, request in enumerate(requests):
            until = () if request.after_text else tuple(filter(None, request.until))
            alike[request.length, until[:_MOST_STOP_TEXTS]].append(at)
        found: dict[int, Reply] = {}
        with progress("The server's replies", len(requests)) as advance:
            for (length, until), members in alike.items():
                sizes = {at: len(requests[at].prompt) + length for at in members}
                for batch in batched(members, sizes.__getitem__, _TOKENS_AT_ONCE, _PROMPTS_AT_ONCE):
                    prompts = [requests[at].prompt for at in batch]
                    replies = api.answer(self.endpoint, prompts, length, until)
                    found |= zip(batch, map(self._read, replies), strict=True)
                    advance(len(batch))
        return [found[at] for at in range(len(requests))]

    def _read(self, reply: api.Reply) -> Reply:
        """From its tokens where it gives them, since servers decode a first space differently."""
        ids = reply.ids[:-1] if reply.ids and reply.ids[-1] in self.stop else reply.ids
        is_known = reply.ids and all(0 <= x < len(self.tokenizer) for x in reply.ids)
        return Reply(self.tokenizer.decode(ids) if is_known else reply.text, not reply.stopped)

    def weigh(self, requests: Sequence[Continuation]) -> list[Likelihood]:
        if self.endpoint.dialect is None or not self.endpoint.top:
            raise RequestError("refused", "it gives no logprobs for a prompt, which the task needs")
        found = []
        with progress("The server's likelihoods", len(requests)) as advance:
            for batch in batched(requests, lambda x: len(x.ids), _TOKENS_AT_ONCE, _PROMPTS_AT_ONCE):
                given = api.score(self.endpoint, [x.ids for x in batch])
                for request, scores in zip(batch, given, strict=True):
                    if not scores.top:
                        raise RequestError("refused", "the answer lacks the likeliest tokens")
                    own, best = scores.logprobs[-request.length :], scores.top[-request.length :]
                    is_greedy = all(x >= top for x, (_, top) in zip(own, best, strict=True))
                    found.append(Likelihood(sum(own), is_greedy))
                advance(len(batch))
        return found
