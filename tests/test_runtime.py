import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from qconvert.checkpoint.read import open_checkpoint
from qconvert.runtime import generation, model
from qconvert.runtime.meta_model import build_meta_model
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.scheduler import pause, schedule
from qconvert.runtime.weights import Weights

CPU = Machine((torch.device("cpu"),))
SAMPLES = [tiny.sample_ids(length, seed=length) for length in (24, 5, 17)]


def streamed(folder, dtype=torch.float32, observe=None, **weights):
    return Model(Weights(open_checkpoint(folder), **weights), dtype, CPU, observe)


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_equal_transformers_own(model_of, family):
    ours, theirs = streamed(model_of(family)), plain(model_of(family))
    for sample, final in zip(SAMPLES, final_states(ours, SAMPLES, "test"), strict=True):
        expected = theirs(torch.tensor([sample])).logits[0]
        torch.testing.assert_close(ours.logits(final), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gemma3_text"])
@pytest.mark.parametrize("resident_bytes", [0, 1 << 30])
def test_batched_generation_equals_one_prompt_at_a_time(
    model_of, family, resident_bytes, monkeypatch
):
    monkeypatch.setattr(generation, "_RESIDENT_CPU_BYTES", resident_bytes)
    replies = generation.generate(streamed(model_of(family)), SAMPLES, 12, set(), "test")
    theirs = plain(model_of(family))
    for prompt, reply in zip(SAMPLES, replies.tokens, strict=True):
        ids = list(prompt)
        for _ in range(12):
            ids.append(int(theirs(torch.tensor([ids])).logits[0, -1].argmax()))
        assert reply == ids[len(prompt) :]


def test_observed_keys_are_those_in_the_cache_after_norm_and_rope(model_of):
    seen = {}
    ours = streamed(model_of("qwen3"), observe=lambda *call: seen.update({call[:2]: call[2]}))
    list(final_states(ours, SAMPLES[:1], "test"))
    cache = DynamicCache()
    plain(model_of("qwen3"))(torch.tensor(SAMPLES[:1]), past_key_values=cache)
    torch.testing.assert_close(seen["model.layers.1.self_attn", "k"], cache.layers[1].keys)
    torch.testing.assert_close(seen["model.layers.1.self_attn", "v"], cache.layers[1].values)


def test_each_tensor_is_read_once_and_dropped_before_the_next_block(model_of):
    reads, models = [], []

    def read(checkpoint, name):
        reads.append(name)
        if name.startswith("model.layers.1."):
            first = models[0].network.model.layers[0]
            assert first.mlp.down_proj._loaded is None and first.input_layernorm.weight.is_meta
        return Weights(checkpoint).read(checkpoint, name)

    models.append(streamed(model_of(), read=read))
    list(final_states(models[0], SAMPLES, "test"))
    stored = set(tiny.read_tensors(model_of()))
    assert sorted(reads) == sorted(stored - {"model.embed_tokens.weight", "lm_head.weight"})


def test_waves_bound_the_paused_samples_and_change_nothing(model_of, monkeypatch):
    ours = streamed(model_of())
    together = list(final_states(ours, SAMPLES, "test"))
    monkeypatch.setattr(model, "_CPU_WAVE_BYTES", 40_000)
    assert ours.waves(SAMPLES) == [SAMPLES[:1], SAMPLES[1:]]
    assert all(map(torch.equal, final_states(ours, SAMPLES, "test"), together))


def test_a_failure_on_either_side_of_a_walk_unwinds_every_job(model_of):
    ours, ended = streamed(model_of()), []

    def job():
        try:
            ours.job(SAMPLES[0])()
        finally:
            ended.append(True)

    with pytest.raises(KeyError), schedule([job, job]) as passes:
        for _ in passes:
            raise KeyError
    with (
        pytest.raises(ZeroDivisionError),
        schedule([job, lambda: 1 / 0]) as passes,
    ):
        list(passes)
    assert len(ended) == 3 and torch.is_grad_enabled()


def test_a_paused_jobs_settings_are_its_own():
    def settings():
        is_fixed = torch.equal(torch.randn(4), torch.randn(4))
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), is_fixed

    def plain_job():
        pause(0, torch.ones(1))
        return settings()

    def special_job():
        with torch.enable_grad(), torch.autocast("cpu"), model.FixedNoise():
            return plain_job()

    with schedule([special_job, plain_job, special_job]) as passes:
        assert [settings() for _ in passes] == [(False,) * 3]
    assert passes.finish() == [(True,) * 3, (False,) * 3, (True,) * 3]


def test_a_model_far_larger_than_memory_is_built(model_of, tmp_path):
    def enlarge(config):
        config["intermediate_size"] = 1 << 36

    huge = open_checkpoint(tiny.altered(model_of("qwen2"), tmp_path / "huge", config=enlarge))
    network = build_meta_model(huge, torch.float32)
    assert network.model.layers[0].mlp.up_proj.weight.shape == (1 << 36, 128)
