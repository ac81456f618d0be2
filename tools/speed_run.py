"""The time to reach a held-out masked-word loss from scratch, for transformers' usual recipe and for two of ours.

    python tools/speed_run.py wikitext-2-valid.txt wikitext-2-test.txt
    python tools/speed_run.py --step

The loss to reach is the one at which transformers ends. A schedule must know its length, so each of our recipes is run
at growing lengths until one gets there. All share a vocabulary, a size, a batch, a search for the learning rate and the
masks that they are scored on. A time is that of the whole job, from the text to the weights, with kernels cached.
`--step` compares only an update of ModernBERT's architecture with PyTorch's, on the same rows.
"""

import argparse
import functools
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

import stageline as sl
from stageline.ir.machine import cores
from stageline.models import bert

LENGTH, ROWS, TOKENS, SCORED_ROWS = 128, 16, 4096, 256
SIZES = bert.PRESETS["tiny"]
RATES = 1e-3 * 2.0 ** np.arange(-4, 7)
GROWTH = 2**0.5


class Race:
    def __init__(self, text, held_out, folder):
        self.text, self.folder = text, folder
        self.vocabulary = bert.data.Vocabulary.train(bert.data.read_texts(text), TOKENS)
        self.vocabulary.save(folder / "vocab.txt")
        self.tokenizer = transformers.BertTokenizerFast.from_pretrained(folder)
        self.collate = transformers.DataCollatorForLanguageModeling(self.tokenizer)
        torch.manual_seed(0)
        scored = self.collate(self.blocks(held_out)[:SCORED_ROWS])
        self.ids, self.labels = scored["input_ids"], scored["labels"]

    def blocks(self, path):
        """The text, cut into full rows."""
        lines = [line for line in Path(path).read_text("utf-8").splitlines() if line.strip()]
        ids = np.concatenate(self.tokenizer(lines, add_special_tokens=False)["input_ids"]).tolist()
        first, last, size = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id, LENGTH - 2
        return [[first, *ids[at : at + size], last] for at in range(0, len(ids) - size + 1, size)]

    def score(self, model):
        with torch.no_grad():
            return model.eval()(input_ids=self.ids, labels=self.labels).loss.item()

    def theirs(self, steps, rate, seed):
        """As run_mlm.py trains: AdamW, clipping and a linear decay. A warm-up is added, which BERT needs."""
        start = time.perf_counter()
        torch.manual_seed(seed)
        sizes = {"hidden_size": SIZES.hidden_size, "intermediate_size": SIZES.intermediate_size}
        sizes |= {"num_hidden_layers": SIZES.layers, "num_attention_heads": SIZES.heads}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(self.tokenizer), **sizes))
        optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        rows = self.blocks(self.text)
        sampler = torch.utils.data.RandomSampler(rows, num_samples=steps * ROWS)
        for batch in torch.utils.data.DataLoader(rows, ROWS, sampler=sampler, collate_fn=self.collate):
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return time.perf_counter() - start, self.score(model)

    def ours(self, steps, rate, seed, **recipe):
        run, exported = self.folder / "run", self.folder / "exported"
        settings = {"sequence_length": LENGTH, "micro_batch_size": ROWS, "gradient_accumulation_factor": 1}
        settings |= {"vocab_file": self.folder / "vocab.txt", "no_validation": True, "output": run}
        start = time.perf_counter()
        bert.pretrain(self.text, steps=steps, lr=rate, seed=seed, **settings | recipe)
        seconds = time.perf_counter() - start
        bert.export(run, exported, format="hf")
        loss = self.score(transformers.AutoModelForMaskedLM.from_pretrained(exported))
        shutil.rmtree(run)
        shutil.rmtree(exported)
        return seconds, loss


def reporting(name, run):
    run(2, 1e-3, 0)  # imports, and fills the cache of kernels

    @functools.cache
    def reported(steps, place, seed):
        seconds, loss = run(steps, float(RATES[place]), seed)
        print(f"  {name}: {steps} steps at {RATES[place]:g}, seed {seed}: {loss:.3f} in {seconds:.1f} s", flush=True)
        return seconds, np.nan_to_num(loss, nan=np.inf)

    return reported


def tuned(run, steps, place):
    """The place in RATES of one that does better than half and than twice as much."""
    while True:
        best = min(range(max(place - 1, 0), min(place + 2, len(RATES))), key=lambda at: run(steps, at, 0)[1])
        if best == place:
            return place
        place = best


def speed_run(race, steps, seeds):
    def over_seeds(run, steps, place):
        return np.array([run(steps, place, seed) for seed in range(seeds)]).T

    def line(name, steps, place, seconds, losses):
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        return f"{name}: {seconds.mean():.1f} s, {steps} steps at {RATES[place]:g}, losses {each}"

    run = reporting("transformers", race.theirs)
    their_place = place = tuned(run, steps, 5)
    their_seconds, target = over_seeds(run, steps, place)
    lines = [line("transformers", steps, place, their_seconds, target)]
    for name, recipe, shortest in [("--recipe modern", {"recipe": "modern"}, steps / 16), ("defaults", {}, steps / 2)]:
        run, length, place = reporting(name, functools.partial(race.ours, **recipe)), shortest, their_place
        while True:
            place = tuned(run, round(length), place)
            gives_up = run(round(length), place, 0)[0] > their_seconds.mean()
            if gives_up or run(round(length), place, 0)[1] <= target.mean():
                seconds, losses = over_seeds(run, round(length), place)
                if gives_up or losses.mean() <= target.mean():
                    break
            length *= GROWTH
        share = f"{seconds.mean() / their_seconds.mean():.2f} of its time"
        outcome = share if losses.mean() <= target.mean() else f"not reached in {share}"
        lines.append(f"{line(name, round(length), place, seconds, losses)}: {outcome}")
    print(f"To a loss of {target.mean():.3f}:", *lines, sep="\n")


def compare_steps(rounds=5):
    """Every row is one full sequence, so neither side has padding. PyTorch too predicts only the masked tokens."""
    objective = bert.data.Objective(0.3, next_sentence=False, whole_documents=True)
    for layers, width, inner, length, rows in [(2, 128, 384, 128, 16), (6, 768, 1152, 512, 2)]:
        sizes = {"layers": layers, "hidden_size": width, "heads": width // 64, "intermediate_size": inner}
        config = replace(bert.ModernBertConfig(**sizes), vocab_size=TOKENS)
        batch = bert.data.generated(TOKENS, sequence_length=length, sequences=64, objective=objective).rows(0, rows)
        settings = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // 64}
        settings |= {"intermediate_size": inner, "sparse_prediction": True, "pad_token_id": 0}
        model = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(vocab_size=TOKENS, **settings))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        labels = np.full(batch["input_ids"].shape, -100)
        owners, slots = np.nonzero(batch["mlm_labels"] >= 0)
        labels[owners, batch["mlm_positions"][owners, slots]] = batch["mlm_labels"][owners, slots]
        feeds = {"input_ids": torch.tensor(batch["input_ids"]), "labels": torch.tensor(labels)}

        def theirs(model=model, feeds=feeds, optimizer=optimizer):
            model(**feeds).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        with sl.Session(bert.pretraining_model(config), loss="loss", optimizer=sl.optim.AdamW(1e-4)) as session:
            sides = [theirs, functools.partial(session.run, batch)]
            times = np.median([[timed(side) for side in sides] for _ in range(rounds)], axis=0)
        shape = f"{layers} layers of {width}, {rows} rows of {length}"
        print(f"{shape}: PyTorch {times[0] * 1e3:.0f} ms, ours {times[1] * 1e3:.0f} ms, {times[0] / times[1]:.2f}x")


def timed(step):
    step()  # meanwhile the other side's threads stop spinning
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?")
    parser.add_argument("held_out", nargs="?")
    parser.add_argument("--steps", type=int, default=400, help="of transformers' run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--step", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(cores())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.step:
        compare_steps()
        return
    if not arguments.held_out:
        parser.error("name a text to train on, and one to score on")
    with tempfile.TemporaryDirectory() as folder:
        speed_run(Race(arguments.text, arguments.held_out, Path(folder)), arguments.steps, arguments.seeds)


if __name__ == "__main__":
    main()
