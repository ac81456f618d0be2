"""The benchmark's BERT step, as its batch and as each of the other frameworks takes it."""

import functools
import multiprocessing
import os
import tempfile
from contextlib import nullcontext

import numpy as np
import torch
from torch import nn
from torch.nn import functional

LENGTH, PREDICTIONS, VOCABULARY, DROPOUT = 128, 20, 30522, 0.1


def batch(sequences, length=LENGTH, predictions=PREDICTIONS):
    generator = np.random.default_rng(0)
    return {
        "input_ids": generator.integers(VOCABULARY, size=(sequences, length)),
        "token_type_ids": generator.integers(2, size=(sequences, length)),
        "attention_mask": np.ones((sequences, length), np.int64),
        "mlm_positions": np.sort(generator.random((sequences, length)).argsort()[:, :predictions]),
        "mlm_labels": generator.integers(VOCABULARY, size=(sequences, predictions)),
    }


class TorchLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.heads = config.hidden_size, config.heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        context = functional.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT).transpose(1, 2).flatten(2)
        x = self.norm1(x + functional.dropout(self.out(context), DROPOUT))
        return self.norm2(x + functional.dropout(self.down(functional.gelu(self.up(x))), DROPOUT))


class TorchBert(nn.Module):
    """Leaner than transformers' BERT: one product for q, k and v, no mask, and the head only where it is scored."""

    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.words, self.types = nn.Embedding(VOCABULARY, width), nn.Embedding(2, width)
        self.positions, self.norm = nn.Embedding(config.max_positions, width), nn.LayerNorm(width)
        self.layers = nn.Sequential(*(TorchLayer(config) for _ in range(config.layers)))
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.bias = nn.Parameter(torch.zeros(VOCABULARY))
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, input_ids, token_type_ids, mlm_positions, mlm_labels, **_):
        return self.score(self.layers(self.embed(input_ids, token_type_ids)), mlm_positions, mlm_labels)

    def embed(self, input_ids, token_type_ids):
        x = self.words(input_ids) + self.types(token_type_ids) + self.positions.weight[: input_ids.shape[1]]
        return functional.dropout(self.norm(x), DROPOUT)

    def score(self, x, mlm_positions, mlm_labels):
        predicted = self.transform(x.gather(1, mlm_positions[..., None].expand(-1, -1, x.shape[2])).flatten(0, 1))
        return functional.cross_entropy(
            functional.linear(predicted, self.words.weight, self.bias), mlm_labels.flatten()
        )


def micro_batches(data, size):
    parts = {name: torch.from_numpy(array).split(size) for name, array in data.items()}
    return [dict(zip(parts, each, strict=True)) for each in zip(*parts.values(), strict=True)]


def module_step(model, batches, loss=lambda result: result):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    quietly = getattr(model, "no_sync", nullcontext)

    def step():
        optimizer.zero_grad()
        for each in batches:
            with nullcontext() if each is batches[-1] else quietly():
                (loss(model(**each)) / len(batches)).backward()
        optimizer.step()

    return step


def compile_parts(model):
    for layer in model.layers:  # one compile serves them all
        layer.compile(dynamic=False)
    model.score = torch.compile(model.score, dynamic=False)


def torch_step(config, data, micro_batch, compiled=False):
    model = TorchBert(config)
    if compiled:
        compile_parts(model)
    return module_step(model, micro_batches(data, micro_batch))


def join_group(meeting, rank, size):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)


def ddp_rank_step(config, data, micro_batch, rank, size=2):
    model = nn.parallel.DistributedDataParallel(TorchBert(config), gradient_as_bucket_view=True)
    return module_step(model, micro_batches(data, micro_batch)[rank::size])


def _serve(pipe, meeting, rank, size, *arguments):
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    join_group(meeting, rank, size)
    step = ddp_rank_step(*arguments, rank, size)
    while pipe.recv():
        pipe.send(step())


class DdpStep:
    """A process on each core, which waits to be told to take a step."""

    def __init__(self, config, data, micro_batch):
        context, size = multiprocessing.get_context("spawn"), torch.get_num_threads()
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(size)), strict=True)
        for rank, pipe in enumerate(theirs):
            arguments = pipe, f"{self.folder.name}/meeting", rank, size, config, data, micro_batch
            context.Process(target=_serve, args=arguments, daemon=True).start()

    def __call__(self):
        for pipe in self.pipes:
            pipe.send(True)
        for pipe in self.pipes:
            pipe.recv()

    def __del__(self):
        for pipe in self.pipes:
            pipe.send(False)


def jax_step(config, data, micro_batch):
    """TorchBert again, with a whole step as one program."""
    import jax
    import optax
    from jax import numpy as jnp

    arrays = {name: x.detach().numpy() for name, x in TorchBert(config).named_parameters()}
    weights = {name: jnp.array(x.T if name.startswith(("layers", "transform")) else x) for name, x in arrays.items()}
    batches = {name: jnp.array(x.reshape(-1, micro_batch, x.shape[1])) for name, x in data.items()}
    count = len(batches["input_ids"])
    optimizer = optax.adamw(1e-4)

    def loss(w, key, input_ids, token_type_ids, mlm_positions, mlm_labels, **_):
        keys = iter(jax.random.split(key, 3 * config.layers + 1))

        def dense(x, name):
            return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

        def norm(x, name):
            return jax.nn.standardize(x, epsilon=1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

        def drop(x):
            return jnp.where(jax.random.bernoulli(next(keys), 1 - DROPOUT, x.shape), x / (1 - DROPOUT), 0)

        rows, length = input_ids.shape
        x = w["words.weight"][input_ids] + w["types.weight"][token_type_ids] + w["positions.weight"][:length]
        x = drop(norm(x, "norm")).reshape(rows * length, -1)
        for at in (f"layers.{number}" for number in range(config.layers)):
            q, k, v = dense(x, f"{at}.qkv").reshape(rows, length, 3, config.heads, -1).transpose(2, 0, 3, 1, 4)
            context = drop(jax.nn.softmax(q @ k.mT * q.shape[-1] ** -0.5)) @ v
            x = norm(x + drop(dense(context.swapaxes(1, 2).reshape(x.shape), f"{at}.out")), f"{at}.norm1")
            x = norm(x + drop(dense(jax.nn.gelu(dense(x, f"{at}.up"), False), f"{at}.down")), f"{at}.norm2")
        x = x[(mlm_positions + length * jnp.arange(rows)[:, None]).reshape(-1)]
        logits = norm(jax.nn.gelu(dense(x, "transform.0"), False), "transform.2") @ w["words.weight"].T + w["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, mlm_labels.reshape(-1)).mean() / count

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(w, state, key):
        def accumulate(total, each):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(w, **each)), None

        keys = jax.random.split(key, count + 1)
        total, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, w), batches | {"key": keys[1:]})
        changes, state = optimizer.update(total, state, w)
        return optax.apply_updates(w, changes), state, keys[0]

    held = [weights, optimizer.init(weights), jax.random.key(0)]

    def step():
        held[:] = jax.block_until_ready(update(*held))

    return step
