"""A new process's first token after 2,000 tokens, from the store's folder and without."""

import statistics
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

ROUNDS, PREFIX, QUESTION = 3, 2000, 20


def first_token(seed, folder):
    """Prints the token and its seconds, which leave out the imports and the loading of the weights."""
    import torch
    import transformers

    from cachekit import PrefixCache, patch
    from tests.helpers import SMOL, tokens

    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids, began = torch.cat([tokens(1, PREFIX), tokens(1, QUESTION, seed)], 1), time.perf_counter()
    if folder:
        patch(prefix_cache=PrefixCache(1e9, directory=folder), strict=True)
    print(int(model.generate(ids, max_new_tokens=1)[0, -1]), time.perf_counter() - began)


def in_a_process(seed, folder):
    command = [sys.executable, "-m", "tests.benchmarks.restart", str(seed), folder]
    token, seconds = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return token, float(seconds)


def main():
    with TemporaryDirectory() as folder:
        in_a_process(ROUNDS + 1, folder)
        rounds = [[in_a_process(seed, own) for own in ("", folder)] for seed in range(1, ROUNDS + 1)]
    medians = []
    for name, runs in zip(("stock generate", "from the folder"), zip(*rounds, strict=True), strict=True):
        seconds = [own for _, own in runs]
        medians.append(statistics.median(seconds))
        print(f"{name}: {medians[-1]:.2f} s ({min(seconds):.2f}-{max(seconds):.2f})")
    print(f"speedup {medians[0] / medians[1]:.1f}, same tokens: {all(a[0] == b[0] for a, b in rounds)}")


if __name__ == "__main__":
    first_token(int(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
