"""RoBERTa, XLM-R and MPNet, whose positions count on from the padding token's id."""

from dataclasses import replace

import numpy as np

from wasmllm.kernels.interface import PAGE, RowKey
from wasmllm.runners.native import graph
from wasmllm.runners.native.architectures.bert import Bert, Names
from wasmllm.runners.native.graph import Value


class Roberta(Bert):
    names = Names(("", "roberta."), pooler="classifier.dense", classifier="classifier.out_proj")

    def padding_token(self) -> object:
        return self.config.get("pad_token_id", 1)

    def positions(self) -> Value:
        count, padding = self.config.size("max_position_embeddings", 512), self.padding_token()
        if type(padding) is not int or not 0 <= padding < count - 1:
            raise self.config.unknown("pad_token_id")
        name = f"{self.root}embeddings.position_embeddings.weight"
        table = self.tensor(name, count, self.hidden).rows(padding, count)
        return graph.lookup(table, RowKey.ORDINAL, padding_token=padding)


class MPNet(Roberta):
    names = replace(
        Roberta.names,
        roots=("", "mpnet."),
        projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attended="attention.attn.o",
        attended_norm="attention.LayerNorm",
    )

    def padding_token(self) -> int:
        return 1

    def token_types(self) -> None:
        return None

    def distance_biases(self) -> graph.Floats:
        """Each direction has 16 buckets: 8 of one distance, then 8 that widen up to 128."""
        self.config.expect(relative_attention_num_buckets=32)
        name = f"{self.root}encoder.relative_attention_bias.weight"
        reach = self.config.size("max_position_embeddings", 512) + PAGE
        ahead = np.arange(-reach, reach)
        edges = [*range(1, 9), *(8 * 2 ** (step / 2) for step in range(1, 8))]
        buckets = np.searchsorted(edges, abs(ahead), side="right") + 16 * (ahead > 0)
        return np.ascontiguousarray(self.tensor(name, 32, self.heads).read()[buckets].T)
