"""GPT-2 in Flax NNX, with optional LoRA, and a loader for its weights on the Hugging Face hub."""

import json
import pathlib

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors.numpy
import tokenizers
from flax import nnx

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Block(nnx.Module):
    def __init__(self, config, *, lora_rank, dtype, rngs):
        width, common = config["n_embd"], {"dtype": dtype, "rngs": rngs}

        def linear(inputs, outputs):
            if not lora_rank:
                return nnx.Linear(inputs, outputs, **common)
            return nnx.LoRALinear(inputs, outputs, lora_rank=lora_rank, lora_dtype=dtype, **common)

        # The attributes have the names that the hub's files use.
        self.heads = config["n_head"]
        self.ln_1 = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], **common)
        self.ln_2 = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], **common)
        self.attn = nnx.Dict(c_attn=linear(width, 3 * width), c_proj=linear(width, width))
        self.mlp = nnx.Dict(c_fc=linear(width, 4 * width), c_proj=linear(4 * width, width))
        self.dropout = nnx.Dropout(config["resid_pdrop"], rngs=rngs)

    def __call__(self, x):
        projected = self.attn["c_attn"](self.ln_1(x)).astype(jnp.float32)
        projected = projected.reshape(*x.shape[:2], 3, self.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(projected, axis=2), is_causal=True)
        x += self.dropout(self.attn["c_proj"](attended.reshape(x.shape)))
        return x + self.dropout(self.mlp["c_proj"](nnx.gelu(self.mlp["c_fc"](self.ln_2(x)))))


class GPT2(nnx.Module):
    """The weights are float32, and `dtype` is that of the matrix products."""

    def __init__(self, config, *, lora_rank=0, dtype=jnp.float32, rngs):
        width, common = config["n_embd"], {"dtype": dtype, "rngs": rngs}
        self.wte = nnx.Embed(config["vocab_size"], width, **common)
        self.wpe = nnx.Embed(config["n_positions"], width, **common)
        self.h = nnx.List(
            Block(config, lora_rank=lora_rank, **common) for _ in range(config["n_layer"])
        )
        self.ln_f = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], **common)

    def __call__(self, ids):
        x = (self.wte(ids) + self.wpe(jnp.arange(ids.shape[1]))).astype(jnp.float32)
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x)).astype(jnp.float32)


def load(name, **options):
    """Returns the model and the tokenizer that a folder holds, or that the hub has by this name."""
    folder = pathlib.Path(name)
    if not folder.is_dir():
        folder = pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    config, weights, tokenizer = (folder / file for file in FILES)
    model = GPT2(json.loads(config.read_bytes()), rngs=nnx.Rngs(0), **options)
    saved = safetensors.numpy.load_file(weights)
    saved = {key.removeprefix("transformer."): value for key, value in saved.items()}
    for key, variable in pretrained(model).items():
        variable[...] = jnp.asarray(saved[key], jnp.float32)
    return model, tokenizers.Tokenizer.from_file(str(tokenizer))


def pretrained(model):
    """The model's variables, other than LoRA's, by their names in the hub's files."""
    return {
        ".".join(map(str, [*path[:-1], "bias" if path[-1] == "bias" else "weight"])): variable
        for path, variable in nnx.iter_graph(model)
        if isinstance(variable, nnx.Param) and not isinstance(variable, nnx.LoRAParam)
    }
