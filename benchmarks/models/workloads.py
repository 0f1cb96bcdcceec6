"""Real models in 16 bits, all but one with random weights.

They need transformers, timm and diffusers.

Each is a factory: `kernelopt optimize workloads.py:llama_prefill`. NAME_small is the same model at
a size that runs without a GPU. runs.py says which ones train, and how each is compiled.
"""

import functools
import lzma
import os
from pathlib import Path

import torch
from torch import nn

DECODER_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
LLAMA_1B, LLAMA_8B = (2048, 8192, 32, 8, 128256), (4096, 14336, 32, 8, 128256)
SMALL_DECODER = (1, 64, 128, 4, 2, 211)
SMALL_ENCODER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
PREFILL = {"use_cache": False, "logits_to_keep": 1}


class Classifying(nn.Module):
    """This is a vision model with its loss."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.model(images), labels)


class Predicting(nn.Module):
    """This is a language model with its loss."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


class Decoding(nn.Module):
    """This is one step of decoding, over a static cache that is half full."""

    def __init__(self, model, batch, length):
        from transformers import StaticCache

        super().__init__()
        self.model, self.cache = model.eval(), StaticCache(model.config, max_cache_len=length)
        prompt = torch.randint(200, (batch, length // 2))
        with torch.no_grad():
            model(input_ids=prompt, past_key_values=self.cache, logits_to_keep=1)

    def forward(self, tokens):
        return self.model(input_ids=tokens, past_key_values=self.cache, use_cache=True).logits


def _transformer(kind, **sizes):
    import transformers

    model_type = getattr(transformers, kind)
    return model_type(model_type.config_class(**sizes))


def _decoder(kind, small, sizes, **more):
    named = dict(zip(DECODER_SIZES, SMALL_DECODER if small else sizes, strict=True))
    no_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    return _transformer(kind, **named, **no_ids, **more).bfloat16()


def _tokens(small, batch, length, vocabulary):
    return torch.randint(200, (2, 16)) if small else torch.randint(vocabulary, (batch, length))


def _padded(tokens):
    """Return the inputs with a mask whose rows hold between half and all of the tokens."""
    batch, length = tokens.shape
    lengths = torch.linspace(length, length // 2, batch)[:, None]
    return {"input_ids": tokens, "attention_mask": (torch.arange(length) < lengths).long()}


def llama_prefill(small=False):
    model = _decoder("LlamaForCausalLM", small, (8, *LLAMA_1B))
    return model, {"input_ids": _tokens(small, 4, 2048, 128256), **PREFILL}


def _prefilling(small, lengths):
    model, inputs = llama_prefill(small)
    batch, vocabulary = len(inputs["input_ids"]), model.config.vocab_size
    return model, [inputs | {"input_ids": torch.randint(vocabulary, (batch, n))} for n in lengths]


def llama_prefill_lengths(small=False):
    return _prefilling(small, (12, 20, 24) if small else (512, 1024, 2048))


def llama_prefill_outside(small=False):
    return _prefilling(small, (7, 29) if small else (201, 2200))


def llama_padded(small=False):
    model = _decoder("LlamaForCausalLM", small, (4, *LLAMA_8B))
    return model, {**_padded(_tokens(small, 4, 2048, 128256)), **PREFILL}


def llama_train(small=False):
    model = _decoder("LlamaForCausalLM", small, (4, *LLAMA_1B))
    return Predicting(model), (_tokens(small, 2, 2048, 128256),)


def qwen3_train(small=False):
    sizes = (4, 1024, 3072, 16, 8, 151936)
    model = _decoder("Qwen3ForCausalLM", small, sizes, head_dim=16 if small else 128)
    return Predicting(model), (_tokens(small, 2, 2048, 151936),)


def moe_prefill(small=False):
    names = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
    experts = dict(zip(names, (4, 2, 32) if small else (64, 8, 768), strict=True))
    model = _decoder("Qwen3MoeForCausalLM", small, (2, 2048, 6144, 32, 4, 32000), **experts)
    return model, {"input_ids": _tokens(small, 2, 2048, 32000), **PREFILL}


def _decoding(small, batch):
    batch, length = (2, 32) if small else (batch, 2048)
    model = _decoder("LlamaForCausalLM", small, (8, *LLAMA_1B))
    return Decoding(model, batch, length), (torch.randint(200, (batch, 1)),)


def llama_decode_1(small=False):
    return _decoding(small, 1)


def llama_decode_32(small=False):
    return _decoding(small, 32)


def gpt2_train(small=False):
    fewer = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 211, "n_positions": 16}
    model = _transformer("GPT2LMHeadModel", **(fewer if small else {"n_layer": 4}))
    return Predicting(model), (_tokens(small, 8, 1024, 50257),)


def _encoder(small, **sizes):
    fewer = {**SMALL_ENCODER, "num_attention_heads": 2, "vocab_size": 211}
    return _transformer("BertModel", **(fewer if small else sizes))


def bert(small=False):
    return _encoder(small).bfloat16(), _padded(_tokens(small, 64, 512, 30000))


def minilm(small=False):
    model = _encoder(small, hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    return model.half(), _padded(_tokens(small, 32, 128, 30000))


def t5_encoder(small=False):
    names = ("d_model", "d_ff", "num_layers", "num_heads", "d_kv", "vocab_size")
    sizes = (32, 32, 1, 2, 16, 211) if small else (768, 2048, 6, 12, 64, 32128)
    named = dict(zip(names, sizes, strict=True))
    model = _transformer("T5EncoderModel", feed_forward_proj="gated-gelu", **named)
    return model.bfloat16(), _padded(_tokens(small, 32, 512, 32000))


def _vision(name, small, batch=128, **smaller):
    import timm

    model = timm.create_model(name, **({"num_classes": 10, **smaller} if small else {}))
    return model, torch.randn((4, 3, 32, 32) if small else (batch, 3, 224, 224))


def _inferring(model, images):
    return model.bfloat16(), images.bfloat16()


def _training(model, images):
    return Classifying(model), (images, torch.randint(model.num_classes, images.shape[:1]))


SMALL_VIT = {"img_size": 32, "embed_dim": 32, "depth": 1, "num_heads": 2}
SMALL_RESNET = {"layers": (1, 1, 1, 1), "channels": (64, 64, 64, 64)}


def vit(small=False):
    return _inferring(*_vision("vit_base_patch16_224", small, **SMALL_VIT))


def resnet50(small=False):
    return _inferring(*_vision("resnet50", small, **SMALL_RESNET))


def convnext(small=False):
    return _inferring(*_vision("convnext_tiny", small, depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)))


def swin(small=False):
    smaller = {"img_size": 32, "window_size": 4, "embed_dim": 16}
    stages = {"depths": (2, 1), "num_heads": (2, 2)}
    return _inferring(*_vision("swin_tiny_patch4_window7_224", small, **smaller, **stages))


def efficientnet(small=False):
    return _inferring(*_vision("test_efficientnet" if small else "efficientnet_b0", small))


def regnet(small=False):
    widths = {"depth": 4, "w0": 16, "wa": 16, "wm": 1.4, "group_size": 8}
    return _inferring(*_vision("regnety_032", small, **widths))


def mixer(small=False):
    if small:
        return _shrunk("MlpMixer", img_size=32, patch_size=8, num_blocks=1, embed_dim=32)
    return _inferring(*_vision("mixer_b16_224", small))


def poolformer(small=False):
    if small:
        return _shrunk("MetaFormer", depths=(1,), dims=(16,), use_mlp_head=False)
    return _inferring(*_vision("poolformer_s12", small))


def _shrunk(kind, **sizes):
    """This is for a family whose factories in timm take no other sizes."""
    import timm

    model = getattr(timm.models, kind)(num_classes=10, **sizes)
    return _inferring(model, torch.randn(4, 3, 32, 32))


def resnet18_pretrained(small=False):
    """Its batch repeats real pictures. pretrained.py names their files, and that of the weights."""
    import timm
    from PIL import Image
    from safetensors.torch import load

    file, model = Path(os.environ["RESNET18_WEIGHTS"]), timm.create_model("resnet18.a1_in1k")
    content = file.read_bytes()
    model.load_state_dict(load(lzma.decompress(content) if file.suffix == ".xz" else content))
    config = timm.data.resolve_model_data_config(model)
    if small:  # its first stage alone, so the classes mean nothing
        config["input_size"] = (3, 32, 32)
        model.layer2 = model.layer3 = model.layer4 = nn.Identity()
        model.fc.weight = nn.Parameter(model.fc.weight[:, :64].detach().clone())
    prepare, paths = timm.data.create_transform(**config), os.environ["RESNET18_PICTURES"]
    images = [prepare(Image.open(path).convert("RGB")) for path in paths.split(os.pathsep)]
    batch = len(images) if small else 128
    return _inferring(model, torch.stack([images[at % len(images)] for at in range(batch)]))


def vit_train(small=False):
    return _training(*_vision("vit_small_patch16_224", small, **SMALL_VIT))


def resnet26_train(small=False):
    return _training(*_vision("resnet26d", small, batch=96, **SMALL_RESNET))


def dit(small=False):
    from diffusers import DiTTransformer2DModel

    batch, side, layers = (2, 8, 1) if small else (8, 64, 6)
    heads = {"num_attention_heads": 2, "attention_head_dim": 16} if small else {}
    model = DiTTransformer2DModel(num_layers=layers, sample_size=side, **heads)
    return model.bfloat16(), {
        "hidden_states": torch.randn(batch, 4, side, side).bfloat16(),
        "timestep": torch.randint(999, (batch,)),
        "class_labels": torch.randint(999, (batch,)),
    }


def vae_decoder(small=False):
    from diffusers import AutoencoderKL

    widths = (32, 32) if small else (128, 256, 512, 512)
    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=1 if small else 2,
    )
    latents = torch.randn((1, 4, 8, 8) if small else (2, 4, 64, 64))
    return model.decoder.bfloat16(), (latents.bfloat16(),)


def __getattr__(name):
    factory = globals().get(name.removesuffix("_small"))
    if factory is None:
        raise AttributeError(name)
    return functools.partial(factory, small=True)
