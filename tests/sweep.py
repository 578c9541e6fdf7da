"""Runs every architecture through every operation, and writes docs/support-table.md.

python -m tests.sweep           all of them
python -m tests.sweep NAME...   only these, printed
"""

import copy
import sys
import warnings
from collections import Counter
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

import cachekit
from tests import zoo
from tests.helpers import MEMORY, Counting, left_padded, oracle, tokens

IDS, MASK = tokens(2, 21), left_padded(21, 0, 6)


def verdict(found, expected):
    return "right" if (found - expected).abs().max() < 1e-3 else "WRONG"


def judged(model, state):
    return verdict(state.logits, oracle(model, state.tokens, state.attention_mask))


def decoded(model, mask=None, **options):
    state = cachekit.prefill(model, IDS, mask, **options)
    for token in tokens(12, 2, seed=1):
        state.step(token)
    return state


def stock(model, **options):
    logits = {"return_dict_in_generate": True, "output_logits": True, "use_cache": True}
    result = model.generate(IDS, max_new_tokens=12, **logits, **options)
    expected = [oracle(model, ids) for ids in (IDS, result.sequences[:, :-1])]
    return verdict(torch.stack([result.logits[0], result.logits[-1]]), torch.stack(expected)).lower()


def stock_quantized(model):
    stock(model, cache_implementation="quantized", cache_config={"q_group_size": 8})
    return "runs"


def quantized(model):
    """Judged against the exact cache by the median step, as rounding may flip a choice of experts in some."""
    model = zoo.tiny_model(model.zoo_name, window=56)
    ids = tokens(2, 100)
    exact, packed = (cachekit.prefill(model, ids[:, :80], **MEMORY[name]) for name in ("growing", "packed"))
    errors = []
    for token in ids[:, 80:].T:
        for state in (exact, packed):
            state.step(token)
        errors += ((packed.logits - exact.logits).norm(dim=1) / exact.logits.norm(dim=1)).tolist()
    if not torch.tensor(errors).median() < 0.1:
        return "WRONG"
    return (
        "packed" if any(hasattr(getattr(layer, "store", None), "blocks") for layer in packed.cache.layers) else "exact"
    )


def beams(model):
    state = cachekit.prefill(model, IDS)
    for step in range(10):
        state.select([[0, 0, 1, 1], [1, 0, 3, 3], [0, 0, 2, 3]][min(step, 2)])
        state.step(tokens(1, 4, step)[0])
    return judged(model, state)


def rewind(model):
    state, verdicts = decoded(model), set()
    for length in (31, 22, 6):
        state.rewind(length)
        verdicts.add(judged(model, state))
    return min(verdicts)


def save(model):
    with TemporaryDirectory() as folder:
        decoded(model).save(f"{folder}/state")
        (state := cachekit.load(f"{folder}/state", model)).step([4, 5])
    return judged(model, state)


def patch(model):
    results = []
    for options in ({}, {"attention_mask": MASK}, {"num_beams": 3}, {"cache_implementation": "static"}):
        try:
            expected = copy.deepcopy(model).generate(IDS, max_new_tokens=12, **options)
        except Exception:
            continue
        with cachekit.patch():
            found = copy.deepcopy(model).generate(IDS, max_new_tokens=12, **options)
        # Where stock's static cache is wrong, its default one has the last word.
        results.append(
            torch.equal(found, expected)
            or (
                bool(options)
                and torch.equal(found, model.generate(IDS, max_new_tokens=12))
                and "cache_implementation" in options
            )
        )
    return "stock fails" if not results else "same" if all(results) else "DIFFERS"


def graph(model):
    compiler = Counting()
    result = judged(model, decoded(model, compile_config=compiler.config))
    torch._dynamo.reset()
    return result if len(compiler.graphs) == 1 else "WRONG"


CHECKS = {
    "stock": stock,
    "stock static": lambda model: stock(model, cache_implementation="static"),
    "stock quantized": stock_quantized,
    "growing": lambda model: judged(model, decoded(model, prefill_chunk_size=8)),
    "static": lambda model: judged(model, decoded(model, **MEMORY["static"])),
    "quantized": quantized,
    "padding": lambda model: judged(model, decoded(model, MASK)),
    "beams": beams,
    "rewind": rewind,
    "save": save,
    "patch": patch,
    "one graph": graph,
}


def survey(name, columns=tuple(CHECKS)):
    """The verdict in each column, and the reasons for any that is not plainly right."""
    model, cells, notes = zoo.tiny_model(name), {}, []
    model.zoo_name = name
    for column in columns:
        with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                cells[column] = CHECKS[column](model)
            except cachekit.CacheError as error:
                cells[column] = "refused"
                notes.append(str(error).split(": ")[-1].split(". ")[0])
            except Exception as error:
                cells[column] = (
                    "fails" if column.startswith("stock") else f"CRASHES ({type(error).__name__}: {error})"[:150]
                )
        if cells[column] == "WRONG" and any("own mask ignores" in str(warning.message) for warning in caught):
            cells[column] = "warned"
            notes.append("the cache applies a window that the model's mask ignores, as stock's does")
    if cells.get("growing") == "right" and "stock" in {layer.kind for layer in cachekit.plan_cache(model).layers}:
        notes.append("served through transformers' own growing layers")
    return cells, "; ".join(dict.fromkeys(notes))


def faults(cells):
    return {column: cell for column, cell in cells.items() if cell[:5].isupper()}


def quietly(name):
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    cells, note = survey(name)
    print(name, *cells.values(), note, sep=" | ", flush=True)
    return cells, note


def main(names):
    with get_context("spawn").Pool(2, maxtasksperchild=25) as pool:
        chosen = names or zoo.architectures()
        results = dict(zip(chosen, pool.map(quietly, chosen, 1), strict=True))
    lines = [
        "# Support table\n",
        f"Written by `python -m tests.sweep` with transformers {transformers.__version__}, for {len(results)} "
        "architectures. [Supported models](models.md) explains the method and the words.\n",
        "| check | results |\n|---|---|",
    ]
    for column in CHECKS:
        counts = Counter(cells[column] for cells, _ in results.values())
        lines.append(f"| {column} | {', '.join(f'{count} {cell}' for cell, count in counts.most_common())} |")
    lines += ["", f"| architecture | {' | '.join(CHECKS)} | notes |", "|---" * (len(CHECKS) + 2) + "|"]
    lines += [f"| {name} | {' | '.join(cells.values())} | {note} |" for name, (cells, note) in results.items()]
    if not names:
        Path("docs/support-table.md").write_text("\n".join(lines) + "\n")
    return any(faults(cells) for cells, _ in results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
