"""Runs a Transformers model whose MoE blocks are expertd's, so that its experts are never loaded.

expertctl run -- python transformers_moe.py CHECKPOINT --prompt "The capital of France is"
"""

import argparse
import math
from pathlib import Path
from typing import Any

import expertd
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


class Block(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, checkpoint: expertd.Checkpoint, layer: int) -> None:
        super().__init__()
        self.checkpoint, self.layer = checkpoint, layer

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.checkpoint.run(self.layer, hidden_states)


def load_paged(folder: Path) -> Any:
    """The blocks are swapped as the model is built, which is before Transformers loads any weight."""
    checkpoint = expertd.Checkpoint(folder, threads=torch.get_num_threads())
    stock = MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(folder))]

    def build(model: Any, config: Any) -> None:
        stock.__init__(model, config)
        for number, layer in enumerate(model.model.layers):
            if number in checkpoint.layers:
                name = "block_sparse_moe" if hasattr(layer, "block_sparse_moe") else "mlp"
                setattr(layer, name, Block(checkpoint, number))

    ignored = [rf"layers\.{number}\.(mlp|block_sparse_moe)\." for number in checkpoint.layers]
    members = {
        "__init__": build,
        "__module__": stock.__module__,
        "_keys_to_ignore_on_load_unexpected": ignored,
    }
    paged: Any = type(stock.__name__, (stock,), members)
    return paged.from_pretrained(folder, dtype=torch.float32)


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    windows = [window[None] for window in tokens.split(WINDOW) if len(window) > 1]
    total = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    return math.exp(total / sum(window.numel() - 1 for window in windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--perplexity", type=Path, metavar="FILE", help="measure it on this text instead")
    parser.add_argument(
        "--stock", action="store_true", help="swap nothing, to compare with an unconverted model"
    )
    arguments = parser.parse_args()

    folder = arguments.checkpoint
    model = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if arguments.stock
        else load_paged(folder)
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = arguments.perplexity.read_text() if arguments.perplexity else arguments.prompt
    inputs = tokenizer(text, return_tensors="pt")
    with torch.inference_mode():
        if arguments.perplexity:
            tokens = inputs.input_ids[0]
            print(f"Perplexity {perplexity(model, tokens):.4f} over {len(tokens)} tokens")
        else:
            print(
                tokenizer.decode(
                    model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)[0]
                )
            )


if __name__ == "__main__":
    main()
