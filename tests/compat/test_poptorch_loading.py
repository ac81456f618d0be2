"""PopTorch's data loaders give each item once, in batches of the size that a call takes."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils import data

from stageline.compat import poptorch
from stageline.compat.poptorch import DataLoaderMode

pytestmark = pytest.mark.timeout(120)


def test_the_loader_combines_batches():
    options = poptorch.Options().deviceIterations(2).replicationFactor(3)
    loader = poptorch.DataLoader(options, range(30), batch_size=2, mode=poptorch.DataLoaderMode.Async)
    assert loader.combinedBatchSize == 12 and [x.tolist() for x in loader] == [[*range(12)], [*range(12, 24)]]
    sampler = torch.utils.data.BatchSampler(range(30), 2, True)
    assert_close(list(poptorch.DataLoader(options, range(30), batch_sampler=sampler)), list(loader))
    assert len(poptorch.DataLoader(options, range(30), 2, drop_last=False)) == 3


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(worker.id, len(self), worker.num_workers))

    def __len__(self):
        return 101


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("mode", "drop_last", "sizes"),
    [(DataLoaderMode.AsyncRebatched, True, [20] * 5), (DataLoaderMode.Async, False, [20] * 5 + [1])],
)
def test_the_remainders_of_workers_fill_further_batches(mode, drop_last, sizes):
    options = poptorch.Options().deviceIterations(4)
    loader = poptorch.DataLoader(options, Stream(), 5, num_workers=3, drop_last=drop_last, mode=mode)
    batches = list(loader)
    assert [len(x) for x in batches] == sizes and len(loader) == len(sizes)
    assert len(torch.cat(batches).unique()) == sum(sizes)


def test_a_program_collates_each_micro_batch_of_its_sampler():
    def loaded(collate):
        options, sampler = poptorch.Options().deviceIterations(2), [[1], [2, 3], [4]]
        return list(poptorch.DataLoader(options, range(5), batch_sampler=sampler, collate_fn=collate))

    assert_close(loaded(lambda items: {"x": torch.tensor([*items, 0][:2])}), [{"x": torch.tensor([1, 0, 2, 3])}])
    assert loaded(frozenset) == [{1, 2, 3}]  # what cannot be joined is collated as a whole


@pytest.mark.parametrize("drop_last", [True, False])
def test_an_accessor_rebatches(drop_last):
    loader = data.DataLoader(range(12), 3, drop_last=drop_last)
    accessor = poptorch.AsynchronousDataAccessor(loader, rebatched_size=5)
    assert_close(list(accessor), expected := list(data.DataLoader(range(12), 5, drop_last=drop_last)))
    assert len(accessor) == len(expected)


@pytest.mark.parametrize("shuffle", [False, True])
def test_processes_get_parts_of_one_size_that_do_not_overlap(shuffle):
    def part(number):
        options = poptorch.Options().randomSeed(1)
        options.Distributed.configureProcessId(number, 3)
        return torch.cat(list(poptorch.DataLoader(options, range(29), 4, shuffle=shuffle)))

    parts = torch.stack([part(number) for number in range(3)])
    assert parts.shape == (3, 8) and len(parts.unique()) == 24
    assert torch.equal(parts.flatten(), torch.arange(24)) != shuffle
