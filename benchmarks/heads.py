"""A private head on a frozen backbone, on the user's copies of two public data sets.

The images are an .npz of chest X-rays with `official_test`, and the texts a CSV of medical
abstracts with `text`, `label` and `group`. Each run has five sites, threshold Paillier and
distributed noise, and all else as `simulate` leaves it.
"""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

from benchmarks.figures import OUT, Sheet
from flower_secure.simulations.baselines import train_in_process
from flower_secure.tables.lots import lots_of
from flower_secure.tables.patients import TEST_SHARE, Patients
from flower_secure.training.head import Head, head_recipe
from flower_secure.training.images.backbone import Backbone, features_of, fetch_backbone
from flower_secure.training.images.reading import read_images
from flower_secure.training.problem import Score, score
from flower_secure.training.settings import Settings

RUNS, SITES, TOKENS = 3, 5, 256
BACKBONE, ENCODER = "microsoft/resnet-18", "sentence-transformers/all-MiniLM-L6-v2"


def run(rows: Patients, epsilon: float, seed: int, is_test: Any = None) -> tuple[Score, Score]:
    """Return the private model's score, and the pooled one's."""
    names = pd.util.hash_array(np.asarray(rows.ids, object))
    if is_test is None:
        is_test = lots_of(names, f"side {seed}") < TEST_SHARE
    homes = (lots_of(names, f"site {seed}") * SITES).astype(int)
    sites = [rows.take(np.flatnonzero(~is_test & (homes == site))) for site in range(SITES)]
    settings = Settings(backbone="any", data="any.npz", noise="distributed", epsilon=epsilon)
    head = Head.for_classes(rows.features.shape[1], len(np.unique(rows.labels)))
    private = train_in_process(sites, head, head_recipe(settings), replace(settings, sites=SITES))
    pooled = head.pooled_weights(rows.take(np.flatnonzero(~is_test)), seed)
    test = rows.take(np.flatnonzero(is_test))
    ours, mark = (score(head.logits(w, test.features), test.labels) for w in (private, pooled))
    return ours, mark


def report(sheet: Sheet, name: str, runs: Sequence[tuple[Score, Score]], **least: float) -> None:
    for figure in ("auc", "accuracy"):
        ours, pooled = (
            statistics.mean(getattr(each[at], figure) for each in runs) for at in (0, 1)
        )
        title = f"{name}: {figure.replace('auc', 'AUC')}"
        sheet.add(title, ours, at_least=least.get(figure))
        sheet.add(f"{title}, pooled with no privacy", pooled)


def embed(texts: list[str]) -> NDArray[np.float32]:
    """Average the tokens' last states, as the encoder's authors do."""
    tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    rows = []
    for start in range(0, len(texts), 32):
        some = texts[start : start + 32]
        tokens = tokenizer(some, padding=True, truncation=True, max_length=TOKENS)
        tokens = tokens.convert_to_tensors("pt")
        with torch.no_grad():
            states = encoder(**tokens).last_hidden_state
        rows.append((states * tokens["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(rows)).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("texts", type=Path)
    paths, sheet = parser.parse_args(), Sheet("heads")
    images, backbone = read_images(paths.images), Backbone(fetch_backbone(BACKBONE, print))
    features = features_of(images, backbone, OUT / "features")
    rows = Patients(features, images.classes_of(images.classes), images.patients)
    runs = [run(rows, 0.5, seed) for seed in range(RUNS)]
    report(sheet, "X-rays at ε = 0.5", runs, auc=0.965, accuracy=0.91)
    official = np.load(paths.images)["official_test"]
    report(sheet, "Their official split", [run(rows, 0.5, n, official) for n in range(RUNS)])
    table = pd.read_csv(paths.texts)
    labels = pd.factorize(table["label"])[0].astype(np.float32)
    rows = Patients(embed(table["text"].tolist()), labels, table["group"].to_numpy(np.str_))
    report(sheet, "Abstracts at ε = 1", [run(rows, 1.0, n) for n in range(RUNS)], accuracy=0.53)
    sheet.finish()


if __name__ == "__main__":
    main()
