"""The rules match transformers' models, which they know nothing of."""

import pytest
import torch
import transformers

from tests.runtime.graph.rewriting import Rewritten

pytestmark = pytest.mark.slow

SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 99,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "use_cache": False,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
CAUSAL = ("causal", "causal", 2)


@pytest.mark.parametrize(
    ("family", "attention", "is_padded", "found"),
    [
        *((family, "sdpa", False, CAUSAL) for family in ("Llama", "Qwen3", "Gemma", "Phi3")),
        ("Mistral", "sdpa", True, ("grouped", None, 2)),
        ("Olmo2", "eager", True, ("manual", None, 2)),
        ("GPT2", "sdpa", False, ("causal", "causal", 1)),
        ("T5Encoder", "sdpa", True, ("bias", None, 1)),
    ],
)
def test_a_family(family, attention, is_padded, found):
    kind = getattr(transformers, f"{family}Model")
    config = kind.config_class(**SIZES)
    config._attn_implementation = attention
    model, inputs = kind(config).eval(), {"input_ids": torch.randint(99, (2, 16))}
    if is_padded:
        inputs["attention_mask"] = (torch.arange(16) >= torch.tensor([[0], [5]])).long()
    rewritten = Rewritten(model, dynamic=family == "Llama")
    with torch.no_grad():
        torch.testing.assert_close(rewritten(**inputs)[0], model(**inputs)[0])
    assert rewritten.found == [found]
