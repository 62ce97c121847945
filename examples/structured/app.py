"""Answers that a program can use: a dataclass, one of a few words, a pattern."""

from dataclasses import dataclass
from typing import Annotated

from wasmllm_sdk import command, llm

MODEL = "llama2-chat"
TEXT = "Marie Curie was born in Warsaw in 1867, and won two Nobel Prizes."


@dataclass
class Person:
    name: Annotated[str, {"maxLength": 40}]
    city_of_birth: Annotated[str, {"maxLength": 40}]
    year_of_birth: Annotated[int, {"minimum": 1000, "maximum": 2100}]


@command
def main() -> None:
    print(llm.extract(MODEL, f"{TEXT}\n\nDescribe this person in JSON.", Person, temperature=0))

    question = f"{TEXT}\n\nDid she win a prize? Answer Yes or No."
    print(llm.chat(MODEL, question, choices=["Yes", "No"], temperature=0).text)

    question = f"{TEXT}\n\nIn which year was she born?"
    print(llm.chat(MODEL, question, regex=r"[0-9]{4}", temperature=0).text)
