"""The README's table, and the runs behind it: transformers, its continuous batching, llama.cpp and cachekit."""

import argparse
import importlib.util
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.benchmarks import bench, markdown
from tests.helpers import SMOL

STEPS = "stock-generate,stock-compiled,cachekit,cachekit-compiled"
# Each row's title, its run, the field that it shows, llama.cpp's figure, and the contenders in each other column.
COLUMNS = "transformers", "its continuous batching", "cachekit"
BOTH = "stock-generate stock-compiled", "", "cachekit cachekit-compiled"
FOUR_BITS = "stock-quanto", "", "cachekit-4bit cachekit-4bit-compiled"
ROWS = [
    ("ms a token, short prompt", "short", "step_ms", "short", BOTH),
    ("ms a token, long prompt", "long", "step_ms", "long", BOTH),
    ("The same, 4-bit cache", "long", "step_ms", "4-bit", FOUR_BITS),
    ("Seconds to the first token, new prompt", "reuse", "median_seconds", "new", ("stock", "", "cachekit")),
    ("The same, prefix seen before", "reuse", "median_seconds", "seen", ("stock", "", "cachekit-store")),
    (
        "Tokens a second, requests",
        "requests",
        "tokens_per_second",
        "requests",
        ("stock-padded", "stock-continuous", "cachekit"),
    ),
]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.peers", description=__doc__)
    parser.add_argument("--context", type=int, default=7900, help="tokens in the long prompt")
    parser.add_argument("--requests", type=int, default=32)
    given = parser.parse_args()
    if not (shutil.which("llama-server") and importlib.util.find_spec("gguf")):
        parser.error("Put llama.cpp's llama-server on PATH, and run pip install gguf.")
    from tests.benchmarks import llama_cpp

    with TemporaryDirectory() as folder:
        loaded = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), AutoTokenizer.from_pretrained(SMOL)
        theirs = llama_cpp.measure(*loaded, Path(folder, "model.gguf"), given.context, given.requests)
    print("llama.cpp:", theirs, end="\n\n", flush=True)
    runs = {
        "short": f"--only {STEPS},cachekit-bare,cachekit-whole",
        "long": f"--context {given.context} --quantized --only {STEPS},stock-quanto,cachekit-4bit,cachekit-4bit-compiled",
        "reuse": f"--reuse --context {min(llama_cpp.SHARED, given.context)}",
        "requests": f"--requests --batch {given.requests}",
    }
    results = {name: bench(SMOL, *options.split())["contenders"] for name, options in runs.items()}
    rows = []
    for title, run, field, own, columns in ROWS:
        cells = [
            " / ".join(f"{results[run][name].get(field, float('nan')):.3g}" for name in names.split())
            for names in columns
        ]
        rows.append([title, *cells, f"{theirs[own]:.3g}"])
    print(markdown(["", *COLUMNS, "llama.cpp"], *rows))


if __name__ == "__main__":
    main()
