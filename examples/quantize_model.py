"""What does each recipe cost a real model? Quantizes SmolLM2 and compares its predictions.

    pip install transformers torch
    python examples/quantize_model.py [MODEL] [--to RECIPE]... [--text FILE] [--tokens N]

A recipe is a scheme and any options of `lanewise convert`, as in --to "int4 --group 32".
Without a model it downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB) from Hugging Face.
Without a text it reads Python's own help. Each recipe takes a minute or two on one core, and the
original's logits take 1.6 GB.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = ["int8", "fp8", "fp8_block", "mxfp8", "nvfp4", "int4_asym", "int4", "mxfp4"]
WINDOW = 512


def convert(*arguments: object) -> dict:
    """Runs the command, and gives its report."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        command = [sys.executable, "-m", "lanewise", "convert", *map(str, arguments)]
        subprocess.run([*command, "--json", report], check=True, stdout=subprocess.DEVNULL)
        return json.loads(report.read_text())


@torch.no_grad()
def logits(folder: object, windows: torch.Tensor) -> Iterator[torch.Tensor]:
    """Each token is predicted from the earlier ones in its window."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for window in windows:
        yield model(window[None, :-1]).logits[0]


def compare(
    new: Iterator[torch.Tensor], original: list[torch.Tensor], windows: torch.Tensor
) -> str:
    """The mean KL divergence from the original, its standard error, and the perplexity."""
    divergences, losses = [], []
    for after, before, window in zip(new, original, windows, strict=True):
        q, p = after.float().log_softmax(-1), before.float().log_softmax(-1)
        divergences.append((p.exp() * (p - q)).sum(-1).mean())
        losses.append(torch.nn.functional.nll_loss(q, window[1:]))
    divergence, perplexity = torch.stack(divergences), torch.stack(losses).mean().exp()
    spread = divergence.std() / len(windows) ** 0.5
    return f"{divergence.mean():8.4f} ± {spread:6.4f}  {perplexity:10.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Quantize a language model by each recipe.")
    parser.add_argument("model", nargs="?", default=MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--to", action="append", help="a recipe (default: each scheme)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to measure on")
    parser.add_argument("--tokens", type=int, default=32 * WINDOW, help="how many to predict")
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids[: arguments.tokens + 1])
    length = min(WINDOW, (len(tokens) - 1) // 2)
    windows = tokens.unfold(0, length + 1, length)

    print(
        f"      size   error        KL divergence  perplexity  on {len(windows) * length:,} tokens"
    )
    original = [each.half() for each in logits(arguments.model, windows)]
    print(f"{'':18}    {compare(iter(original), original, windows)}  original", flush=True)
    for recipe in arguments.to or SCHEMES:
        with tempfile.TemporaryDirectory() as scratch:
            small, decoded = Path(scratch, "small"), Path(scratch, "decoded")
            report = convert(arguments.model, small, "--to", *shlex.split(recipe))
            # Decoded, the model runs in float32, which is quick on any CPU.
            convert(small, decoded, "--to", "float32")
            cost = compare(logits(decoded, windows), original, windows)
        size, error = report["new_tensor_bytes"] / 1e6, report["relative_error"]
        print(f"{size:7.1f} MB  {error:6.4f}    {cost}  {recipe}", flush=True)


if __name__ == "__main__":
    main()
