"""The benchmarks that the package does not ship: `python -m benchmarks NAME [options]`.

Each is a module with two functions. `measure` returns a report, and its parameters are the command's options. `render`
turns the report into a table.
"""

NAMES = {
    "ordinary": "Whole calls beside stock and llama.cpp, with whole and with quantized weights.",
    "engines": "A step beside stock, llama.cpp and CTranslate2.",
    "replies": "Real replies to twelve tasks, with and without lookahead, and beside llama.cpp.",
    "chat": "What conversations gain and cost.",
    "first_call": "A process's first call, with and without kernels on disk.",
    "live": "Hooks, hidden states, an adapter for each request, and a compiled loop of one's own.",
    "prefill": "The time from a prompt to its first token.",
    "reuse": "The first token after a long shared prefix.",
    "restart": "The same in a new process, from the store's folder.",
    "beams": "A whole beam search.",
    "lookup": "A whole call with prompt lookup.",
    "requests": "Many requests of unequal length.",
    "score": "The scoring of multiple choice.",
    "calls": "A first call and a second, to find the wait for compiling.",
    "cold": "The same in new processes, with empty disk caches.",
    "sharing": "What forks, stored prefixes and unequal prompts cost.",
    "architectures": "A step and a prefill beside stock, for any architecture or built-in shape.",
    "growth": "A step and the cache as the text grows.",
    "llama_cpp": "llama.cpp's server on the same weights and workloads.",
    "quality": "The tables and plots of docs/quality.md.",
}
