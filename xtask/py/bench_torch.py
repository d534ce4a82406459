"""PyTorch's side of `cargo xtask bench`: `bench_torch.py roof|WORKLOAD eager|compiled BATCH LENGTH THREADS`.

It sets up and warms up once, and prints a line of JSON. Then, for each number on standard input, it times
that many fp32 steps and prints another line. So rounds can alternate without compiling again.
"""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

VOCABULARY = 32000
# Width, layers, heads and the size of the MLP.
STORIES = {"stories15m": (288, 6, 6, 768), "stories110m": (768, 12, 12, 2048)}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOF_SIZE = 2048


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def roof() -> Callable[[int], dict[str, float]]:
    """The best rate of a large square product, in PyTorch's BLAS or in NumPy's."""
    a, b, c = (torch.randn(ROOF_SIZE, ROOF_SIZE) for _ in range(3))
    products: list[Callable[[], object]] = [
        lambda: torch.mm(a, b, out=c),
        lambda: np.matmul(a.numpy(), b.numpy(), out=c.numpy()),
    ]

    def measure(count: int) -> dict[str, float]:
        best = min(seconds(product) for product in products for _ in range(count))
        return {"flops_per_s": 2 * ROOF_SIZE**3 / best}

    return measure


def load(workload: str) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    if workload in STORIES:
        width, layers, heads, ffn = STORIES[workload]
        config = LlamaConfig.from_dict(
            {
                "vocab_size": VOCABULARY,
                "hidden_size": width,
                "num_hidden_layers": layers,
                "num_attention_heads": heads,
                "intermediate_size": ffn,
                "tie_word_embeddings": True,
            }
        )
        return AutoModelForCausalLM.from_config(config)

    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))


def flops_per_token(model: Any, length: int) -> int:
    """A linear layer takes three products, or two if frozen. Attention takes six, over half the keys."""
    weights = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    linear = sum(2 * weight.numel() * (3 if weight.requires_grad else 2) for weight in weights)
    return int(linear + 6 * model.config.num_hidden_layers * model.config.hidden_size * length)


def training(workload: str, compiled: bool, batch: int, length: int) -> Callable[[int], dict[str, float]]:
    """Whole steps: forward, loss, backward, clipping and AdamW."""
    model = load(workload).train()
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-4, fused=True)
    forward = torch.compile(model) if compiled else model

    def step() -> None:
        ids = torch.randint(VOCABULARY, (batch, length))
        forward(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def measure(count: int) -> dict[str, float]:
        rate = batch * length / statistics.median(seconds(step) for _ in range(count))
        return {"tokens_per_s": rate, "flops_per_token": flops_per_token(model, length)}

    return measure


def main(workload: str, mode: str, batch: str, length: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    measure = (
        roof() if workload == "roof" else training(workload, mode == "compiled", int(batch), int(length))
    )
    measure(2)
    print(json.dumps({"version": torch.__version__}), flush=True)
    unit = 1 if sys.platform == "darwin" else 1024
    for line in sys.stdin:
        figures = measure(int(line))
        figures["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
