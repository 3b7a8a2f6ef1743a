"""One engine's process: `engines.py ENGINE FILE THREADS OUTPUTS`. It answers each line with a number."""

import statistics
import sys
import time

import numpy as np

CONTEXT, STEPS = 4096, 32
TOKENS = np.random.default_rng(0).integers(100, 20000, CONTEXT).tolist()


def open_engine(engine: str, path: str, threads: int):
    """Gives a function that forgets all tokens, and one that appends some and gives the logits after the last."""
    if engine == "treadle":
        from treadle import llm

        sequence = llm.load(path, CONTEXT, threads).sequence()
        return lambda: sequence.truncate(0), sequence.feed
    import llama_cpp

    options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": engine == "flash", "verbose": False}
    peer = llama_cpp.Llama(path, n_ctx=CONTEXT, **options)

    def feed(tokens):
        peer.eval(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(peer.ctx, -1), (peer.n_vocab(),)).copy()

    return peer.reset, feed


def seconds(feed, tokens: list[int]) -> float:
    start = time.perf_counter()
    feed(tokens)
    return time.perf_counter() - start


def serve(engine: str, path: str, threads: str, outputs: str) -> None:
    """A length asks for the seconds of a new prompt, and 0 for those of each of the next tokens."""
    (reset, feed), held = open_engine(engine, path, int(threads)), 8
    np.savez(outputs, feed(TOKENS[:held]))
    print("ready", flush=True)
    for line in sys.stdin:
        if length := int(line):
            reset()
            taken, held = seconds(feed, TOKENS[:length]), length
        else:
            taken, held = statistics.median(seconds(feed, [x]) for x in TOKENS[held : held + STEPS]), held + STEPS
        print(taken, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
