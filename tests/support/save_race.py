"""Two processes save different models into one folder while a third loads it: save_race.py FOLDER SECONDS"""

import multiprocessing
import sys
import time
from pathlib import Path

from modeling_tinyllm import TinyLM, Tokenizer


def model_number(n):
    """The config, the weights and the tokenizer each show the number."""
    model = TinyLM(4, 8, n, 1, 8, 4)
    model.tok.weight.data.fill_(n)
    model.tokenizer = Tokenizer.from_text("abcd"[:n])
    return model


def is_whole(model):
    return model.config.n_head == model.tok.weight[0, 0].item() == model.tokenizer.vocab_size


def keep_saving(folder, n, start, stop):
    model = model_number(n)
    start.wait()
    while not stop.is_set():
        model.save_pretrained(folder)


def main(folder, seconds):
    context = multiprocessing.get_context("spawn")
    start, stop = context.Barrier(3), context.Event()
    model_number(1).save_pretrained(folder)
    savers = [context.Process(target=keep_saving, args=(folder, n, start, stop), daemon=True) for n in (2, 4)]
    for saver in savers:
        saver.start()
    start.wait()
    loads, end = [], time.monotonic() + seconds
    while time.monotonic() < end or len({model.config.n_head for model in loads} - {1}) < 2:
        assert all(saver.is_alive() for saver in savers)
        loads.append(TinyLM.from_pretrained(folder))
    stop.set()
    for saver in savers:
        saver.join()
        assert saver.exitcode == 0
    loads.append(TinyLM.from_pretrained(folder))
    assert not list(folder.glob(".tinyllm-*"))
    print(f"loads: {len(loads)}, mixes: {sum(not is_whole(model) for model in loads)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
