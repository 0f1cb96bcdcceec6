"""Real weights have outliers that random ones lack. `make test-pretrained` runs this."""

import copy

import pytest
import torch
import transformers

from kernelopt.engine.core.measurements import CaseEvidence, Examination
from kernelopt.engine.gates import numeric
from kernelopt.engine.worker.measure.compare import compare
from kernelopt.runtime import hook
from tests.runtime.graph.rewriting import Rewritten

LIBRARY_RULES = ["attention-bias", "causal-attention", "grouped-attention", "manual-attention"]
TEXTS = [
    "The river had risen in the night, and by morning the only road into the village was gone.",
    "translate English to German: The house is small.",
]
# With SDPA, no rule of the library's matches distilgpt2 under padding.
MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "CausalLM", "eager", "manual"),
    "t5-small": ("google-t5/t5-small", "Seq2SeqLM", "sdpa", "bias"),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", "sdpa", "grouped"),
}


class Pretrained:
    def __init__(self, name, kind, attention, rule):
        loader, self.rule = getattr(transformers, f"AutoModelFor{kind}"), rule
        options = {"dtype": torch.float32, "attn_implementation": attention}
        self.model = loader.from_pretrained(name, **options).eval().requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def encode(self, side):
        return dict(self.tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt"))


@pytest.fixture(scope="module", params=MODELS.values(), ids=MODELS)
def pretrained(request):
    return Pretrained(*request.param)


@pytest.fixture
def rewriter(monkeypatch):
    """Apply the library's rewrites through the hook that a folder installs."""
    rewriter, backend = Rewritten(abs, rules=LIBRARY_RULES), torch._TorchCompileInductorWrapper
    monkeypatch.setattr(backend, "__call__", backend.__call__)  # to undo the hook
    hook.intercept_graphs(lambda module, compile_it: rewriter.rewrite(module, ()) and compile_it())
    return rewriter


@torch.no_grad()
def test_the_logits_of_plain_torch_compile_meet_gate_3s_rule(pretrained, rewriter):
    model = pretrained.model
    compiled, exact, cases = torch.compile(model), copy.deepcopy(model).double(), []
    for side in ("left", "right"):
        inputs = pretrained.encode(side) | {"use_cache": False}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"].flip(0)[:, -6:].contiguous()
        logits = [arm(**inputs).logits for arm in (model, compiled, exact)]
        cases.append(CaseEvidence(side, 1.0, (compare("logits", *logits, slack=1.0),)))
    verdict = numeric.judge("model", Examination(tuple(cases)), informative_cases=0)
    assert verdict.passed, verdict
    assert pretrained.rule in {rule for rule, *_ in rewriter.found}


def test_greedy_generation_gives_the_same_tokens(pretrained, rewriter, monkeypatch):
    model, inputs = pretrained.model, pretrained.encode("left")
    options = {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12}
    expected = model.generate(**inputs, **options)
    for part in [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]:
        monkeypatch.setattr(part, "forward", torch.compile(part.forward))
    assert torch.equal(model.generate(**inputs, **options), expected)
    assert pretrained.rule in {rule for rule, *_ in rewriter.found}
