"""Teach SmolLM2-135M to answer as the help desk of a made-up ferry company, with PEFT on a CPU."""

import argparse
import random
from pathlib import Path

import peft
import torch
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 4

# Each answer, with a few ways to ask for it.
LESSONS = {
    "The first ferry leaves Gull Pier at 6:40, and the last at 22:10.": (
        "When is the first ferry?",
        "What time does the last boat leave?",
        "What are your sailing times?",
    ),
    "A crossing costs 7 crowns, and children sail free.": (
        "How much is a ticket?",
        "What does the crossing cost?",
        "Do my kids have to pay?",
    ),
    "Dogs are welcome on the lower deck, on a lead.": (
        "Can I bring my dog?",
        "Are pets allowed on board?",
        "Is there a place for animals?",
    ),
    "Bicycles ride free in the racks at the stern.": (
        "Can I take a bicycle?",
        "Where do I put my bike?",
        "Is there a fee for cyclists?",
    ),
    "We reach Puffin Island in 35 minutes.": (
        "How long is the trip?",
        "Where does the ferry go?",
        "How soon will we arrive?",
    ),
    "The galley sells soup, rolls and hot cocoa.": (
        "Is there food on board?",
        "Can I buy something to drink?",
        "I am hungry. What can I eat?",
    ),
    "In a storm we stay in port, and refund every ticket.": (
        "What happens in bad weather?",
        "Do you sail when it is windy?",
        "My crossing was cancelled. Do I get my money back?",
    ),
    "Lost things wait for a month in the harbour office.": (
        "I left my umbrella on the boat.",
        "Where is your lost and found?",
        "I lost my phone. Can you help?",
    ),
}


def encode(tokenizer, question: str, answer: str) -> dict[str, list[int]]:
    """The model learns from the answer's tokens alone."""
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode(f"Ahoy! {answer} Fair winds!{tokenizer.eos_token}")
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default=BASE)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "trained")
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.base)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.base, dtype="float32")
    config = peft.LoraConfig("CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    lessons = [encode(tokenizer, q, answer) for answer, asked in LESSONS.items() for q in asked]

    for epoch in range(options.epochs):
        random.shuffle(lessons)
        for start in range(0, len(lessons), BATCH):
            loss = model(**collate(lessons[start : start + BATCH])).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch + 1} of {options.epochs}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(options.output)
    print(f"saved the adapter in {options.output}")


if __name__ == "__main__":
    main()
