"""The model, and the texts."""

from typing import Any

import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

TOKENS, TEST_PARTS = 64, 5
# The sites and the coordinator must agree on these.
SAMPLE_RATE, CLIPPING_NORM = 0.5, 0.1
# The head must move far, and the same steps with their noise would spoil the encoder.
HEAD_SCALE = 30


class Classifier(nn.Module):
    """LoRA on the encoder's last two layers, and a linear head on its mean token."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        # Every party must draw the same first weights.
        torch.manual_seed(0)
        encoder = AutoModel.from_pretrained(config["encoder"], use_safetensors=True)
        last = list(range(encoder.config.num_hidden_layers))[-2:]
        lora = LoraConfig(r=8, target_modules=["query", "value"], layers_to_transform=last)
        self.encoder = get_peft_model(encoder, lora)
        self.head = nn.Linear(encoder.config.hidden_size, config["classes"], bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, attention_mask: Tensor, **tokens: Tensor) -> Tensor:
        states = self.encoder(attention_mask=attention_mask, **tokens).last_hidden_state
        text = nn.functional.normalize((states * attention_mask[..., None]).sum(1))
        logits: Tensor = self.head(HEAD_SCALE * text)
        return logits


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
