"""Small tokenizers of each style that real models use, saved as real models save them."""

import json

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

VOCABULARY_SIZE = 512

CORPUS = """
The ferry left the harbour at seven, and the town behind it was still asleep. Once upon a time there
was a lighthouse keeper who counted the ships that passed, and wrote each name in a green book.
What is the capital of France? The capital of France is Paris. Hello, world! How are you today?
You are a helpful assistant. The user asks a question, and the system calls a tool for the weather.
A quick brown fox jumps over the lazy dog while three children watch from the garden wall.
Rain is expected in the north on Monday, with strong winds along the coast and snow in the hills.
To make bread, mix flour, water, salt and yeast, then leave the dough to rise for several hours.
{"name": "weather", "arguments": {"city": "Paris", "days": 3, "metric": true}} 0 1 2 4 5 6 7 8 9
Naïve café owners serve crème brûlée; zebras, jackals and quails exist just outside the village.
Nothing happened during the following morning, although everyone thought something might change.
""".splitlines()

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'user' %}[INST] {{ message.content | trim }} [/INST]"
    "{% elif message.role == 'assistant' %} {{ message.content | trim }}{{ eos_token }}"
    "{% elif message.role == 'system' %}<<SYS>>{{ message.content }}<</SYS>>"
    "{% else %}{{ raise_exception('this template knows no such role') }}{% endif %}"
    "{% endfor %}"
)


def _train(tokenizer, size, specials, **options):
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials, show_progress=False, **options
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def _pieces(size, specials):
    """SentencePiece-like pieces, with their merges."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    model = json.loads(_train(tokenizer, size, specials).to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    _train(tokenizer, VOCABULARY_SIZE, specials, initial_alphabet=alphabet)
    return tokenizer, {
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHATML,
    }


def _sentencepiece(legacy=False):
    specials = ["<unk>", "<s>", "</s>"]
    vocabulary, merges = _pieces(VOCABULARY_SIZE, specials + [f"<0x{n:02X}>" for n in range(256)])
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    tokenizer.add_special_tokens(specials)
    if legacy:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", 1)]
    )
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    return tokenizer, {**names, "chat_template": INSTRUCT}


def _unigram(wrapped=False):
    """T5's style, or with `wrapped` XLM-R's. Special tokens are ordinary pieces too."""
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    vocabulary, _ = _pieces(VOCABULARY_SIZE, [*specials, "<", ">", "/"])
    pieces = sorted(vocabulary, key=vocabulary.get)
    tokenizer = Tokenizer(models.Unigram([(piece, -1 - len(piece) / 9) for piece in pieces], 3))
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if wrapped else "$A </s>",
        pair="<s> $A </s> </s> $B </s>" if wrapped else "$A </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    return tokenizer, {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def _wordpiece():
    """Cased, so that a model's own `do_lower_case` makes a difference."""
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    vocabulary, _ = _pieces(VOCABULARY_SIZE, [])
    words = [piece[1:] if piece[0] == "▁" else f"##{piece}" for piece in vocabulary]
    letters = [piece for piece in vocabulary if len(piece) == 1]
    pieces = list(dict.fromkeys(filter(None, specials + letters + words)))[:VOCABULARY_SIZE]
    tokenizer = Tokenizer(
        models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]")
    )
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = {f"{token[1:-1].lower()}_token": token for token in specials}
    return tokenizer, {
        **names,
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
    }


STYLES = {
    "byte-level": _byte_level,
    "sentencepiece": _sentencepiece,
    "sentencepiece-legacy": lambda: _sentencepiece(legacy=True),
    "unigram": _unigram,
    "unigram-wrapped": lambda: _unigram(wrapped=True),
    "wordpiece": _wordpiece,
}


def save_tokenizer(style, directory):
    """Writes the tokenizer's files, and returns the token ids that belong in a model's config."""
    tokenizer, settings = STYLES[style]()
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    return {
        f"{name}_id": tokenizer.token_to_id(settings.get(name, ""))
        for name in ("bos_token", "eos_token", "pad_token")
    }
