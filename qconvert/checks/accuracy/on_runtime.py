"""The checkpoint or the reference as a respondent: batches of requests, as tasks of a rig."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from qconvert.calibration.chat import Tokenizer
from qconvert.calibration.sample import MediaSample, Sample
from qconvert.checks.accuracy.requests import Completion, Continuation, Likelihood, Reply
from qconvert.checks.forward.generation import stop_tokens
from qconvert.checks.forward.rig import Rig, Steps
from qconvert.errors import QconvertError
from qconvert.progress import progress, say
from qconvert.runtime.generation import generate, prompts_at_once
from qconvert.runtime.model import Model
from qconvert.runtime.scheduler import schedule
from qconvert.runtime.weights import Weights

T = TypeVar("T")

_LEAST_ROUND_TOKENS = 32
_WAVE_SAMPLES = 1024  # most are short, and each wave reads all the weights
_LOGIT_ROWS = 256


class NotFinite(QconvertError):
    def __init__(self, where: str) -> None:
        super().__init__(f"the checkpoint gives NaN or infinity in {where}", "quantize it again")
        self.where = where


@dataclass(frozen=True)
class _Ending:
    """Tells whether a reply has come to one of the texts that end it."""

    tokenizer: Tokenizer
    until: tuple[str, ...]
    after_text: bool

    def __call__(self, tokens: list[int]) -> bool:
        text = self.tokenizer.decode(tokens) if self.until else ""
        return any(x in (text.lstrip() if self.after_text else text) for x in self.until if x)

    def just_now(self, tokens: list[int]) -> bool:
        """Asked after each token, so it first looks only at the last few."""
        tail = self.tokenizer.decode(tokens[-1 - max(len(x.encode()) for x in self.until) :])
        return any(x in tail for x in self.until) and self(tokens)


class _Batch(NamedTuple):
    prompts: list[Sample]
    length: int
    ending: _Ending


@dataclass(frozen=True)
class OnRuntime:
    """`room` is the most tokens of a prompt with its reply."""

    rig: Rig
    tokenizer: Tokenizer
    room: int
    is_reference: bool

    def complete(self, requests: Sequence[Completion]) -> list[Reply]:
        """In rounds. A batch lasts as long as its longest reply, so the few long ones go on in a
        later batch of their own. That reads their tokens again, so no round is shorter than those.
        """
        said: list[list[int]] = [[] for _ in requests]
        waiting, is_cut, rounds = list(range(len(requests))), [False] * len(requests), 0
        run = self.rig.run if self.is_reference else None
        stop = stop_tokens(run.checkpoint if run else self.rig.contents.checkpoint, self.tokenizer)
        while waiting:
            batches, waiting = list(self._batches(requests, said, waiting)), []
            what, rounds = "longer replies" if rounds else "replies", rounds + 1
            started = [
                self.rig.start(_reply, self.is_reference, x, stop, self._label(what, n, batches))
                for n, (_, x) in enumerate(batches, 1)
            ]
            for (members, batch), pending in zip(batches, started, strict=True):
                for at, tokens in zip(members, self._finite(*pending.result()), strict=True):
                    left = requests[at].length - len(said[at])
                    said[at] += tokens[:left]
                    if len(tokens) >= min(left, batch.length) and not batch.ending(said[at]):
                        is_cut[at] = left <= batch.length
                        waiting += [] if is_cut[at] else [at]
        return [Reply(self.tokenizer.decode(x), cut) for x, cut in zip(said, is_cut, strict=True)]

    def weigh(self, requests: Sequence[Continuation]) -> list[Likelihood]:
        """Choices of one token each, such as A to D, share a pass."""
        sharing: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for at, request in enumerate(requests):
            sharing[tuple(request.ids[:-1])].append(at)
        waves = self.rig.subject.waves(list(map(list, sharing)), most=_WAVE_SAMPLES)
        groups = [[sharing[tuple(x)] for x in wave] for wave in waves]
        started = []
        for number, wave in enumerate(groups, 1):
            asked = [[requests[at] for at in group] for group in wave]
            label = self._label("likelihoods", number, groups)
            started.append(self.rig.start(_weigh, self.is_reference, asked, label))
        found: dict[int, Likelihood] = {}
        for wave, pending in zip(groups, started, strict=True):
            members = (at for group in wave for at in group)
            found |= zip(members, self._finite(*pending.result()), strict=True)
        return [found[at] for at in range(len(requests))]

    def _batches(
        self, requests: Sequence[Completion], said: Sequence[list[int]], waiting: Sequence[int]
    ) -> Iterator[tuple[list[int], _Batch]]:
        """Longest first, so that memory runs out at once or never."""
        prompts = {
            x: requests[x].prompt + said[x] if said[x] else requests[x].prompt for x in waiting
        }
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for at in sorted(waiting, key=lambda at: (-len(prompts[at]), at)):
            alike[requests[at].until, requests[at].after_text, _form(prompts[at])].append(at)
        for members in alike.values():
            longest = max(requests[at].length - len(said[at]) for at in members)
            while members:
                first, width = requests[members[0]], len(prompts[members[0]])
                # Tokens cannot be added to a prompt with images, so it has one round.
                step = longest if _form(first.prompt) else max(_LEAST_ROUND_TOKENS, width)
                length = min(longest, step, self.room - width)
                count = prompts_at_once(self.rig.subject, width, length)
                taken, members = members[:count], members[count:]
                ending = _Ending(self.tokenizer, first.until, first.after_text)
                yield taken, _Batch([prompts[at] for at in taken], length, ending)

    def _label(self, what: str, number: int, batches: Sequence[object]) -> str:
        whose = "reference's" if self.is_reference else "checkpoint's"
        return f"The {whose} {what}" + f", batch {number} of {len(batches)}" * (len(batches) > 1)

    def _finite(self, results: list[T], non_finite: str | None) -> list[T]:
        if non_finite and self.is_reference:
            hint = "use a sound reference; if it overflows in float16, pass --dtype float32"
            raise QconvertError(f"the reference itself gives NaN or infinity in {non_finite}", hint)
        if non_finite:
            raise NotFinite(non_finite)
        return results


def _form(prompt: Sample) -> Hashable:
    """Prompts with images share a batch only if they agree in this. Others have none."""
    if not isinstance(prompt, MediaSample):
        return None
    return len(prompt), tuple((key, x.shape) for key, x in prompt.inputs.items())


def _model(rig: Rig, is_reference: bool) -> Model:
    """Without the observers of the comparison, which would slow each token."""
    if is_reference and rig.run:
        return Model(Weights(rig.run.checkpoint), rig.run.model.dtype, rig.machine)
    return rig.served_with()


def _reply(
    rig: Rig, is_reference: bool, batch: _Batch, stop: set[int], label: str
) -> Steps[tuple[list[list[int]], str | None]]:
    (prompts, length, ending), run = batch, rig.run if is_reference else None
    what = "scored replies", sorted(stop), length, ending.until, ending.after_text
    if run and (found := run.recall(prompts, *what)) is not None:
        say(f"{label} are in the cache")
        yield [reply.tolist() for reply in found], None
        return
    model = _model(rig, is_reference)
    replies = generate(
        model, prompts, length, stop, label, ending.just_now if ending.until else None
    )
    if run and not replies.non_finite:
        run.keep([torch.tensor(x, dtype=torch.long) for x in replies.tokens], prompts, *what)
    yield replies.tokens, replies.non_finite


def _weigh(
    rig: Rig, is_reference: bool, groups: Sequence[Sequence[Continuation]], label: str
) -> Steps[tuple[list[Likelihood], str | None]]:
    """The requests of a group differ only in their last token."""
    requests, run = [x for group in groups for x in group], rig.run if is_reference else None
    samples, what = [x.ids for x in requests], ("likelihoods", [x.length for x in requests])
    if run and (found := run.recall(samples, *what)) is not None:
        say(f"{label} are in the cache")
        (table,) = found
    else:
        table = _likelihoods(_model(rig, is_reference), groups, label)
        if run:
            run.keep([table], samples, *what)
    non_finite = rig.contents.layout.head if table.isnan().any() else None
    yield [Likelihood(logprob, bool(greedy)) for logprob, greedy in table.tolist()], non_finite


def _likelihoods(model: Model, groups: Sequence[Sequence[Continuation]], label: str) -> Tensor:
    """For each request, its logprob, and 1 if each of its tokens is the likeliest."""

    def last_states(group: Sequence[Continuation]) -> Tensor:
        return model.job(group[0].ids[:-1])()[-max(x.length for x in group) :].clone()

    jobs = [partial(last_states, group) for group in groups]
    with progress(label, len(model.decoder)) as advance, schedule(jobs) as passes:
        for calls in passes:
            model.run_block(calls).unload()
            advance(1)
    finals = passes.finish()
    # One product with the head for many requests, since it is read whole for each.
    ends = torch.tensor([len(x) for x in finals]).cumsum(0).tolist()
    requests = [(end, x) for end, group in zip(ends, groups, strict=True) for x in group]
    places = torch.tensor([at for end, x in requests for at in range(end - x.length, end)])
    tokens = torch.tensor([token for _, x in requests for token in x.ids[-x.length :]])
    logprobs, is_top = torch.zeros(len(places)).double(), torch.zeros(len(places), dtype=torch.bool)
    with torch.no_grad():
        for number, states in enumerate(torch.cat(finals).split(_LOGIT_ROWS)):
            predicted, own = model.logits(states).log_softmax(1), places // _LOGIT_ROWS == number
            rows, wanted = (x[own].to(predicted.device) for x in (places % _LOGIT_ROWS, tokens))
            logprobs[own] = predicted[rows, wanted].cpu().double()
            is_top[own] = (predicted.argmax(1)[rows] == wanted).cpu()
    model.unload_head()
    lengths = [x.length for _, x in requests]
    pairs = zip(logprobs.split(lengths), is_top.split(lengths), strict=True)
    return torch.tensor(
        [(float(x.sum()), float(top.all())) for x, top in pairs], dtype=torch.double
    )
