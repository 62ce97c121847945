"""DistilBERT: BERT without token types, under other names."""

from wasmllm.kernels.interface import Activation
from wasmllm.runners.native.architectures.bert import Bert, Names
from wasmllm.runners.native.checkpoint import Checkpoint


class DistilBert(Bert):
    names = Names(
        roots=("", "distilbert."),
        layers="transformer.layer",
        projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attended="attention.out_lin",
        attended_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        down_norm="output_layer_norm",
        pooler="pre_classifier",
    )
    pooler_activation = Activation.RELU

    def __init__(self, checkpoint: Checkpoint, bits: int) -> None:
        config = checkpoint.config
        # Sinusoidal positions are stored like any others.
        config.ignore("sinusoidal_pos_embds", "tie_weights_")
        config.expect(layer_norm_eps=1e-12)
        config.assume(
            {
                "hidden_size": config.size("dim", 768),
                "intermediate_size": config.size("hidden_dim", 3072),
                "num_hidden_layers": config.size("n_layers", 6),
                "num_attention_heads": config.size("n_heads", 12),
                "hidden_act": config.get("activation", "gelu"),
            }
        )
        super().__init__(checkpoint, bits)

    def token_types(self) -> None:
        return None
