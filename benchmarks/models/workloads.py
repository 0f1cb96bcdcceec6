"""Nine real models in bf16, with random weights. They need timm and transformers."""

import functools

import torch
from torch import nn


class Classifying(nn.Module):
    """A vision model with its loss."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.model(images), labels)


class Predicting(nn.Module):
    """A language model with its loss."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        logits = self.model(input_ids=tokens, use_cache=False).logits
        following = tokens.roll(-1, 1).flatten()
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), following)


def _vision(name, small, side=32, **smaller):
    import timm

    model = timm.create_model(name, **({"num_classes": 10, **smaller} if small else {}))
    images = torch.randn((4, 3, side, side) if small else (128, 3, 224, 224))
    return model.bfloat16(), images.bfloat16()


def _language(kind, small, batch, length, **sizes):
    import transformers

    model_type = getattr(transformers, kind)
    config = model_type.config_class(**sizes, bos_token_id=None, eos_token_id=None)
    tokens = torch.randint(config.vocab_size, (2, 16) if small else (batch, length))
    return model_type(config).bfloat16(), tokens


def efficientnet_b0(small=False):
    return _vision("test_efficientnet" if small else "efficientnet_b0", small)


def swin_tiny(small=False):
    smaller = {"img_size": 32, "window_size": 4, "embed_dim": 16}
    stages = {"depths": (2, 1), "num_heads": (2, 2)}
    return _vision("swin_tiny_patch4_window7_224", small, **smaller, **stages)


def resnet50(small=False):
    return _vision("resnet50", small, layers=(1, 1, 1, 1), channels=(64, 64, 64, 64))


def convnext_tiny(small=False):
    return _vision("convnext_tiny", small, depths=(1, 1, 1, 1), dims=(16, 16, 32, 32))


def vit_base(small=False):
    return _vision("vit_base_patch16_224", small, img_size=32, embed_dim=32, depth=1, num_heads=2)


def resnet18_training(small=False):
    model, images = _vision("resnet18", small, layers=(1, 1, 1, 1), channels=(16, 16, 16, 16))
    return Classifying(model), (images, torch.randint(model.num_classes, images.shape[:1]))


def gpt2_training(small=False):
    fewer = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 211, "n_positions": 16}
    sizes = fewer if small else {"n_layer": 4}
    model, tokens = _language("GPT2LMHeadModel", small, 16, 1024, **sizes)
    return Predicting(model), (tokens,)


def llama(small=False):
    """The shape of Llama 3.2 1B, with four layers."""
    names = (
        *("hidden_size", "intermediate_size", "num_hidden_layers"),
        *("num_attention_heads", "num_key_value_heads", "vocab_size"),
    )
    sizes = (32, 64, 1, 4, 2, 211) if small else (2048, 8192, 4, 32, 8, 128256)
    model, tokens = _language(
        "LlamaForCausalLM", small, 4, 2048, **dict(zip(names, sizes, strict=True))
    )
    return model, {"input_ids": tokens, "use_cache": False}


def bert_base(small=False):
    fewer = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes = {**fewer, "num_attention_heads": 2, "vocab_size": 211} if small else {}
    model, tokens = _language("BertModel", small, 64, 512, **sizes)
    return model, {"input_ids": tokens}


def __getattr__(name):
    """NAME_small is the factory NAME at a size that the Triton interpreter can run."""
    factory = globals().get(name.removesuffix("_small"))
    if factory is None:
        raise AttributeError(name)
    return functools.partial(factory, small=True)
