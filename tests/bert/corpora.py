"""Small made-up data with enough structure to learn from."""

import json

import numpy as np

ANIMALS = {"cat": "milk", "dog": "bones", "cow": "grass", "owl": "mice", "bee": "nectar", "bear": "honey"}
PLACES = ["barn", "forest", "garden", "river", "hill"]

# A model small enough to train in a moment.
SMALL = {"num_layers": 2, "hidden_size": 32, "attention_heads": 2, "sequence_length": 48, "micro_batch_size": 4}


def flags(settings):
    return [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), str(value))]


def write_corpus(path, documents=150):
    random = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(documents):
            animal = random.choice(list(ANIMALS))
            for _ in range(random.integers(2, 5)):
                print(f"The {animal} eats {ANIMALS[animal]} near the {random.choice(PLACES)}.", file=file)
            print(file=file)
    return path


def write_squad(path, paragraphs=120, answers=True):
    random, written = np.random.default_rng(1), []
    for number in range(paragraphs):
        animal, place = random.choice(list(ANIMALS)), random.choice(PLACES)
        context = (
            f"{'Look. ' * random.integers(4)}The {animal} number {number} eats {ANIMALS[animal]} near the {place}."
        )
        answer = {"answers": [{"text": place, "answer_start": context.rindex(place)}]} if answers else {}
        written.append(
            {"context": context, "qas": [{"id": f"q{number}", "question": f"Where is the {animal}?", **answer}]}
        )
    path.write_text(json.dumps({"version": "1.1", "data": [{"title": "Animals", "paragraphs": written}]}))
    return path
