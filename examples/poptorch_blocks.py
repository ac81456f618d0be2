"""A PopTorch program, pipelined over two IPUs, that checks that it trains as plain PyTorch does.

python -m stageline.compat examples/poptorch_blocks.py
"""

import copy

import poptorch
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(16, 32), nn.Tanh())
        self.hidden = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
        self.head = nn.Linear(32, 4)
        self.loss = nn.CrossEntropyLoss()

    def forward(self, x, labels=None):
        logits = self.head(self.hidden(self.features(x)))
        return logits if labels is None else (logits, self.loss(logits, labels))


def main():
    torch.manual_seed(0)
    xs = torch.randn(512, 16)
    ys = xs[:, :4].argmax(1)
    model = Classifier()
    plain = copy.deepcopy(model)
    model.features = poptorch.BeginBlock(model.features, "features", ipu_id=0)
    model.hidden = poptorch.BeginBlock(model.hidden, "hidden", ipu_id=1)

    options = poptorch.Options().deviceIterations(2)
    options.Training.gradientAccumulation(4)
    loader = poptorch.DataLoader(options, torch.utils.data.TensorDataset(xs, ys), batch_size=8, shuffle=True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.02)
    plain_optimizer = torch.optim.AdamW(plain.parameters(), lr=0.02)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for each in (optimizer, plain_optimizer)]
    training = poptorch.trainingModel(model, options, optimizer)

    for epoch in range(3):
        for x, labels in loader:
            _, loss = training(x, labels)
            for update in zip(x.chunk(2), labels.chunk(2), strict=True):
                plain_optimizer.zero_grad()
                plain(*update)[1].backward()
                plain_optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        training.setOptimizer(optimizer)
        print(f"epoch {epoch}: loss {loss:.3f}")

    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
    accuracy = (poptorch.inferenceModel(model.eval())(xs).argmax(1) == ys).float().mean()
    print(f"The weights are PyTorch's, and the accuracy is {accuracy:.0%}.")


if __name__ == "__main__":
    main()
