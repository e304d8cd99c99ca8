"""The model, and the texts."""

from typing import Any

import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

TOKENS, TEST_PARTS = 64, 5
# The sites and the coordinator must agree on these.
SAMPLE_RATE, CLIPPING_NORM = 0.5, 0.1


def make_model(config: Any) -> nn.Module:
    """The seed makes every party's model the same, also where it has no pretrained weights."""
    torch.manual_seed(0)
    encoder = AutoModelForSequenceClassification.from_pretrained(
        config["encoder"], num_labels=config["classes"], use_safetensors=True
    )
    lora = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    return get_peft_model(encoder, lora)


def load_texts(config: Any, site: int | None) -> tuple[dict[str, Tensor], Tensor, Any]:
    """Return the tokens, labels and patients of one site, or of the test rows.

    A row's place depends on its patient alone. With no column `patient`, equal texts are one's.
    """
    table = pd.read_csv(config["data"])
    patients = pd.util.hash_array(table.get("patient", table["text"]).astype(str).to_numpy(object))
    is_test, home = patients % TEST_PARTS == 0, patients // TEST_PARTS % config["sites"]
    own = is_test if site is None else ~is_test & (home == site)
    tokens = AutoTokenizer.from_pretrained(config["encoder"])(
        table["text"][own].tolist(),
        padding="max_length",
        truncation=True,
        max_length=TOKENS,
        return_tensors="pt",
    )
    classes = pd.factorize(table["label"], sort=True)[0]
    return dict(tokens), torch.tensor(classes[own]), patients[own]
