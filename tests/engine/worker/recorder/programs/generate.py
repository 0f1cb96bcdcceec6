"""The recipe of transformers' documentation: a static cache and a compiled forward."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 16}
config = LlamaConfig(vocab_size=32, num_hidden_layers=1, num_attention_heads=2, **sizes)
model = LlamaForCausalLM(config).eval()
model.generation_config.cache_implementation = "static"
model.forward = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True)
model.generate(torch.randint(3, 32, (1, 4)), max_new_tokens=3, min_new_tokens=3, do_sample=False)
