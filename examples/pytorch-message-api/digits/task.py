"""The model, a site's data, and training on it."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 3


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))


def load_site(site: int, sites: int) -> tuple[TensorDataset, TensorDataset]:
    """Return one site's training and test images."""
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels[site::sites] / 16, dtype=torch.float32)
    labels = torch.tensor(digits[site::sites])
    training, test = train_test_split(range(len(labels)), test_size=0.2, random_state=0)
    return (
        TensorDataset(images[training], labels[training]),
        TensorDataset(images[test], labels[test]),
    )


def fit(model: nn.Module, data: TensorDataset) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(EPOCHS):
        for images, labels in DataLoader(data, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()


@torch.no_grad()
def score(model: nn.Module, data: TensorDataset) -> dict[str, float]:
    images, labels = data.tensors
    logits = model(images)
    return {
        "loss": nn.functional.cross_entropy(logits, labels).item(),
        "accuracy": (logits.argmax(dim=1) == labels).float().mean().item(),
    }
